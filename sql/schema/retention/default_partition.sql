-- Moving rows out of the default partition, where a row goes when its day has no partition.
--
-- The rows are moved to a table that is attached only afterwards. That way they are not published a
-- second time, and the application's inserts go on while most of them are copied.
--
-- An `aside` is a former default partition that walpost.set_aside() replaced, and that is being emptied.

-- The days that these tables have rows for. Dates such as 'infinity' can have no partition, and are left out.
CREATE OR REPLACE FUNCTION walpost.days_in(sources regclass[])
RETURNS SETOF timestamptz
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $function$
DECLARE
    source regclass;
BEGIN
    FOREACH source IN ARRAY array_remove(sources, NULL) LOOP
        RETURN QUERY EXECUTE format(
            'SELECT DISTINCT date_trunc(''day'', created_at) FROM %s WHERE created_at BETWEEN ''1000-01-01'' AND ''9999-01-01''',
            source);
    END LOOP;
END
$function$;

-- The columns of a table that an INSERT can set, quoted and sorted by name.
CREATE OR REPLACE FUNCTION walpost.columns_of(relation regclass)
RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $function$
    SELECT string_agg(quote_ident(attname), ', ' ORDER BY attname) FROM pg_attribute
    WHERE attrelid = relation AND attnum > 0 AND NOT attisdropped AND attgenerated = ''
$function$;

-- Moves one day's rows from one table to another, and returns their number. It raises an error if it
-- has not finished by the deadline.
CREATE OR REPLACE FUNCTION walpost.move_day(
    source regclass, target regclass, day timestamptz, deadline timestamptz DEFAULT 'infinity')
RETURNS bigint
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $function$
DECLARE
    moved bigint;
BEGIN
    EXECUTE format(
        'WITH moved AS (DELETE FROM %s WHERE created_at >= %L AND created_at < %L AND clock_timestamp() < %L RETURNING %s)
         INSERT INTO %s (%5$s) TABLE moved',
        source, day, day + interval '1 day', deadline, walpost.columns_of(source), target);
    GET DIAGNOSTICS moved = ROW_COUNT;
    IF clock_timestamp() >= deadline THEN
        RAISE lock_not_available USING MESSAGE = 'too many rows have come to move them while inserts wait';
    END IF;
    RETURN moved;
END
$function$;

-- Replaces the default partition with an empty one, and returns the old table's new name. This is for a
-- large default partition: every ATTACH scans the whole of it while the application's inserts wait.
CREATE OR REPLACE FUNCTION walpost.set_aside(parent regclass, fallback regclass)
RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $function$
DECLARE
    old_name text := fallback::text;
BEGIN
    PERFORM walpost.lock_outbox(parent, ARRAY[fallback]);
    EXECUTE format('ALTER TABLE %s DETACH PARTITION %s', parent, fallback);
    EXECUTE format('ALTER TABLE %s RENAME TO %I', fallback, 'walpost_aside_' || fallback::oid);
    EXECUTE format('CREATE TABLE %s PARTITION OF %s DEFAULT; ALTER TABLE %1$s REPLICA IDENTITY FULL', old_name, parent);
    PERFORM walpost.note_left(parent, fallback, 'aside', NULL), walpost.share_readers(parent, fallback);
    RETURN fallback::text;
END
$function$;

-- Finds or creates the table that a day's rows move to. `is_joining` says whether to attach it afterwards.
--
-- Usually pg_partman's name for that day is free, and a new table is made under it, to be attached. If
-- the name belongs to a partition that walpost has detached, and the columns still match, the rows go
-- there. Otherwise a number is added to the name, and that table stays detached.
CREATE OR REPLACE FUNCTION walpost.table_for(
    parent regclass, day timestamptz, partman text, OUT target regclass, OUT is_joining boolean)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $function$
DECLARE
    full_name text;
BEGIN
    FOR attempt IN 1..1000 LOOP
        EXECUTE format(
            'SELECT format(''%%I.%%I'', nspname,
                           %1$s.check_name_length(relname::text, to_char(%L::timestamptz, datetime_string) || %L, true))
             FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
             JOIN %1$s.part_config ON parent_table = nspname || ''.'' || relname
             WHERE c.oid = %4$s',
            partman, day, CASE attempt WHEN 1 THEN '' ELSE '_' || attempt END, parent::oid)
        INTO STRICT full_name;
        target := to_regclass(full_name);
        is_joining := target IS NULL AND attempt = 1;
        EXIT WHEN target IS NULL;
        IF walpost.columns_of(target) = walpost.columns_of(parent)
           AND EXISTS (SELECT FROM walpost.partitions WHERE (relation, name, state) = (target, full_name, 'detached')) THEN
            RETURN;
        END IF;
    END LOOP;
    EXECUTE format('CREATE TABLE %s (LIKE %s INCLUDING ALL EXCLUDING IDENTITY)', full_name, parent);
    target := full_name::regclass;
    -- With this constraint, the ATTACH does not have to scan the table.
    EXECUTE format(
        'ALTER TABLE %s ADD CONSTRAINT walpost_day CHECK (created_at IS NOT NULL AND created_at >= %L AND created_at < %L)',
        target, day, day + interval '1 day');
END
$function$;

-- Moves the rows of these days out of the default partition and the former ones, to a table for each day.
CREATE OR REPLACE FUNCTION walpost.move_days(
    parent regclass, fallback regclass, asides regclass[], days timestamptz[], partman text)
RETURNS TABLE (action text, detail text)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $function$
DECLARE
    targets       regclass[];
    should_attach boolean[];
    counts        bigint[];
    day_table     record;
    began         timestamptz;
BEGIN
    FOR i IN 1..cardinality(days) LOOP
        day_table := walpost.table_for(parent, days[i], partman);
        targets[i] := day_table.target;
        should_attach[i] := day_table.is_joining;
        counts[i] := (SELECT coalesce(sum(walpost.move_day(aside, targets[i], days[i])), 0) FROM unnest(asides) aside);
    END LOOP;

    -- New rows keep arriving. Repeat until a pass is so short that inserts can wait for one more.
    FOR pass IN 1..10 LOOP
        began := clock_timestamp();
        FOR i IN 1..cardinality(days) LOOP
            counts[i] := counts[i] + walpost.move_day(fallback, targets[i], days[i]);
        END LOOP;
        EXIT WHEN clock_timestamp() < began + interval '50 ms';
    END LOOP;

    -- Move the last rows and attach the tables while inserts wait.
    PERFORM walpost.lock_outbox(parent, ARRAY[fallback]);
    began := clock_timestamp();
    FOR i IN 1..cardinality(days) LOOP
        counts[i] := counts[i] + walpost.move_day(fallback, targets[i], days[i], began + interval '200 ms');
    END LOOP;
    FOR i IN 1..cardinality(days) LOOP
        IF should_attach[i] THEN
            EXECUTE format(
                'ALTER TABLE %s ATTACH PARTITION %s FOR VALUES FROM (%L) TO (%L);
                 ALTER TABLE %2$s DROP CONSTRAINT walpost_day',
                parent, targets[i], days[i], days[i] + interval '1 day');
        ELSE
            PERFORM walpost.note_left(parent, targets[i], 'detached', days[i] + interval '1 day'),
                    walpost.share_readers(parent, targets[i]);
        END IF;
        RETURN QUERY
            SELECT 'moved', format('%s %s to %s', counts[i], CASE counts[i] WHEN 1 THEN 'row' ELSE 'rows' END, targets[i]);
    END LOOP;
END
$function$;

-- Drops a former default partition once all its rows have been moved.
CREATE OR REPLACE FUNCTION walpost.drop_if_empty(aside regclass)
RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $function$
DECLARE
    has_rows boolean;
BEGIN
    EXECUTE format('SELECT EXISTS (TABLE %s)', aside) INTO has_rows;
    IF NOT has_rows THEN
        DELETE FROM walpost.partitions WHERE relation = aside;
        EXECUTE format('DROP TABLE %s', aside);
    END IF;
END
$function$;
