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
        -- Where the clocks show midnight twice, a day begins at the second one.
        RETURN QUERY EXECUTE format(
            'SELECT DISTINCT date_trunc(''day'', CASE WHEN date_trunc(''day'', at) > at THEN at - interval ''12 hours'' ELSE at END)
             FROM (SELECT %I FROM %s) times(at) WHERE at BETWEEN ''1000-01-01'' AND ''9999-01-01''',
            walpost.partition_key(source), source);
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
        'WITH moved AS (DELETE FROM %s WHERE %7$I >= %2$L AND %7$I < %3$L AND clock_timestamp() < %4$L RETURNING %5$s)
         INSERT INTO %6$s (%5$s) TABLE moved',
        source, day, walpost.end_of(day), deadline, walpost.columns_of(source), target, walpost.partition_key(source));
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
    new_name text := (SELECT format('%s.%I', p.relnamespace::regnamespace, f.relname)
                      FROM pg_class p, pg_class f WHERE (p.oid, f.oid) = (parent, fallback));
BEGIN
    PERFORM walpost.lock_outbox(parent, ARRAY[fallback]);
    EXECUTE format('ALTER TABLE %s DETACH PARTITION %s', parent, fallback);
    EXECUTE format('ALTER TABLE %s RENAME TO %I', fallback, 'walpost_aside_' || fallback::oid);
    EXECUTE format('CREATE TABLE %s PARTITION OF %s DEFAULT; ALTER TABLE %1$s REPLICA IDENTITY FULL', new_name, parent);
    PERFORM walpost.share_owner(parent, new_name::regclass);
    PERFORM walpost.note_left(parent, fallback, 'aside', NULL), walpost.share_readers(parent, fallback);
    RETURN fallback::text;
END
$function$;

-- Finds or creates the table that a day's rows move to. `is_joining` says whether to attach it afterwards.
--
-- Usually pg_partman's name for that day is free, and a new table is made under it, to be attached. If
-- the name belongs to a partition that walpost has detached, and the columns still match, the rows go
-- there. Otherwise a number is added to the name, and that table stays detached if its day is over.
CREATE OR REPLACE FUNCTION walpost.table_for(
    parent regclass, day timestamptz, partman text, OUT target regclass, OUT is_joining boolean)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $function$
DECLARE
    settings  record := walpost.partman_settings(parent, partman);
    uncovered tstzrange := walpost.uncovered_part(parent, day);
    outbox    record;
    new_name  text;
    full_name text;
BEGIN
    SELECT nspname, relname INTO outbox FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = parent;
    FOR attempt IN 1..1000 LOOP
        EXECUTE format('SELECT %s.check_name_length($1, $2, true)', partman) INTO STRICT new_name
        USING outbox.relname::text, to_char(day, settings.date_format) || CASE attempt WHEN 1 THEN '' ELSE '_' || attempt END;
        full_name := format('%I.%I', outbox.nspname, new_name);
        target := to_regclass(full_name);
        is_joining := target IS NULL AND attempt = 1;
        EXIT WHEN target IS NULL;
        IF walpost.columns_of(target) = walpost.columns_of(parent) AND walpost.end_of(day) < now()
           AND EXISTS (SELECT FROM walpost.partitions p
                       WHERE (p.relation, p.name, p.outbox, p.state) = (target, full_name, parent, 'detached')) THEN
            RETURN;
        END IF;
    END LOOP;
    EXECUTE format('CREATE TABLE %s (LIKE %s INCLUDING ALL EXCLUDING IDENTITY)', full_name, parent);
    target := full_name::regclass;
    is_joining := is_joining OR walpost.end_of(day) >= now();
    -- With this constraint, the ATTACH does not have to scan the table.
    EXECUTE format(
        'ALTER TABLE %s ADD CONSTRAINT walpost_day CHECK (%I IS NOT NULL AND %2$I >= %3$L AND %2$I < %4$L)',
        target, walpost.partition_key(parent), lower(uncovered), upper(uncovered));
    PERFORM walpost.share_owner(parent, target);
END
$function$;

-- Attaches a table that walpost.table_for() has made.
CREATE OR REPLACE FUNCTION walpost.attach_day(parent regclass, child regclass, day timestamptz)
RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $function$
DECLARE
    uncovered tstzrange := walpost.uncovered_part(parent, day);
BEGIN
    EXECUTE format(
        'ALTER TABLE %s ATTACH PARTITION %s FOR VALUES FROM (%L) TO (%L); ALTER TABLE %2$s DROP CONSTRAINT walpost_day',
        parent, child, lower(uncovered), upper(uncovered));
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
            PERFORM walpost.attach_day(parent, targets[i], days[i]);
        ELSE
            PERFORM walpost.note_left(parent, targets[i], 'detached', walpost.end_of(days[i])),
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
