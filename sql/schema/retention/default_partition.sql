-- Version 3: gets rows out of the default partition. They go to a table that is not attached yet, so
-- they are not published again, and inserts go on while they are copied.

CREATE FUNCTION walpost.ranges(parent regclass)
RETURNS TABLE (child regclass, span tstzrange) LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $function$
    SELECT oid, tstzrange(nullif(btrim(bounds[1], ''''), 'MINVALUE')::timestamptz, nullif(btrim(bounds[2], ''''), 'MAXVALUE')::timestamptz)
    FROM pg_inherits JOIN pg_class ON oid = inhrelid, regexp_match(pg_get_expr(relpartbound, oid), 'FROM \((.*)\) TO \((.*)\)') bounds
    WHERE inhparent = parent AND bounds IS NOT NULL
$function$;

CREATE FUNCTION walpost.is_uncovered(parent regclass, day timestamptz)
RETURNS boolean LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $function$
    SELECT NOT EXISTS (SELECT FROM walpost.ranges(parent) WHERE span && tstzrange(day, day + interval '1 day'))
$function$;

CREATE FUNCTION walpost.days_in(sources regclass[])
RETURNS SETOF timestamptz LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $function$
DECLARE
    source regclass;
BEGIN
    FOREACH source IN ARRAY array_remove(sources, NULL) LOOP
        RETURN QUERY EXECUTE format(
            'SELECT DISTINCT date_trunc(''day'', created_at) FROM %s WHERE created_at BETWEEN ''1000-01-01'' AND ''9999-01-01''', source);
    END LOOP;
END
$function$;

CREATE FUNCTION walpost.columns_of(relation regclass)
RETURNS text LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $function$
    SELECT string_agg(quote_ident(attname), ', ' ORDER BY attname) FROM pg_attribute
    WHERE attrelid = relation AND attnum > 0 AND NOT attisdropped AND attgenerated = ''
$function$;

CREATE FUNCTION walpost.move_day(source regclass, target regclass, day timestamptz, deadline timestamptz DEFAULT 'infinity')
RETURNS bigint LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $function$
DECLARE
    moved bigint;
BEGIN
    EXECUTE format('WITH moved AS (DELETE FROM %s WHERE created_at >= %L AND created_at < %L AND clock_timestamp() < %L RETURNING %s)
                    INSERT INTO %s (%5$s) TABLE moved',
                   source, day, day + interval '1 day', deadline, walpost.columns_of(source), target);
    GET DIAGNOSTICS moved = ROW_COUNT;
    IF clock_timestamp() >= deadline THEN
        RAISE lock_not_available USING MESSAGE = 'too many rows have come to move them while inserts wait';
    END IF;
    RETURN moved;
END
$function$;

-- The parent first: an insert that waited for the default partition alone would fail once it got it.
-- Inserts wait from here to the commit, so nothing else is waited for.
CREATE FUNCTION walpost.lock_outbox(parent regclass, children regclass[])
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $function$
BEGIN
    EXECUTE format('LOCK TABLE ONLY %s', parent);
    PERFORM set_config('lock_timeout', '20ms', true);
    EXECUTE format('LOCK TABLE ONLY %s', array_to_string(parent || children, ', ONLY '));
    -- Postgres 14 overlooks ATTACH and DETACH in a running stream, until a publication changes.
    IF current_setting('server_version_num')::int < 150000 THEN
        CREATE PUBLICATION walpost_refresh;
        DROP PUBLICATION walpost_refresh;
    END IF;
END
$function$;

-- Whoever may read the outbox may go on reading a table that leaves it.
CREATE FUNCTION walpost.share_readers(parent regclass, child regclass)
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $function$
DECLARE
    reader text;
BEGIN
    FOR reader IN SELECT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
                  FROM pg_class, aclexplode(relacl) WHERE oid = parent AND privilege_type = 'SELECT' AND NOT relrowsecurity LOOP
        EXECUTE format('GRANT SELECT ON %s TO %s', child, reader);
    END LOOP;
END
$function$;

-- Each ATTACH reads the whole default partition while inserts wait, so a large one is replaced first.
CREATE FUNCTION walpost.set_aside(parent regclass, fallback regclass)
RETURNS text LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $function$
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

-- The table for a day's rows: a new one under pg_partman's name for that day, or else the detached
-- one that has the name, or else a new one beside that, which stays detached.
CREATE FUNCTION walpost.table_for(parent regclass, day timestamptz, partman text, OUT target regclass, OUT is_joining boolean)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $function$
DECLARE
    full_name text;
BEGIN
    FOR attempt IN 1..1000 LOOP
        EXECUTE format(
            'SELECT format(''%%I.%%I'', nspname, %1$s.check_name_length(relname::text, to_char(%L::timestamptz, datetime_string) || %L, true))
             FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace JOIN %1$s.part_config ON parent_table = nspname || ''.'' || relname
             WHERE c.oid = %4$s', partman, day, CASE attempt WHEN 1 THEN '' ELSE '_' || attempt END, parent::oid) INTO STRICT full_name;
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
    -- It spares the ATTACH a scan.
    EXECUTE format('ALTER TABLE %s ADD CONSTRAINT walpost_day CHECK (created_at IS NOT NULL AND created_at >= %L AND created_at < %L)',
                   target, day, day + interval '1 day');
END
$function$;

CREATE FUNCTION walpost.move_days(parent regclass, fallback regclass, asides regclass[], days timestamptz[], partman text)
RETURNS TABLE (action text, detail text) LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $function$
DECLARE
    targets regclass[];
    joining boolean[];
    counts  bigint[];
    one     record;
    began   timestamptz;
BEGIN
    FOR i IN 1..cardinality(days) LOOP
        one := walpost.table_for(parent, days[i], partman);
        targets[i] := one.target;
        joining[i] := one.is_joining;
        counts[i] := (SELECT coalesce(sum(walpost.move_day(aside, targets[i], days[i])), 0) FROM unnest(asides) aside);
    END LOOP;
    -- Until so little has come meanwhile that inserts can wait for it.
    FOR pass IN 1..10 LOOP
        began := clock_timestamp();
        FOR i IN 1..cardinality(days) LOOP
            counts[i] := counts[i] + walpost.move_day(fallback, targets[i], days[i]);
        END LOOP;
        EXIT WHEN clock_timestamp() < began + interval '50 ms';
    END LOOP;

    PERFORM walpost.lock_outbox(parent, ARRAY[fallback]);
    began := clock_timestamp();
    FOR i IN 1..cardinality(days) LOOP
        counts[i] := counts[i] + walpost.move_day(fallback, targets[i], days[i], began + interval '200 ms');
    END LOOP;
    FOR i IN 1..cardinality(days) LOOP
        IF joining[i] THEN
            EXECUTE format('ALTER TABLE %s ATTACH PARTITION %s FOR VALUES FROM (%L) TO (%L); ALTER TABLE %2$s DROP CONSTRAINT walpost_day',
                           parent, targets[i], days[i], days[i] + interval '1 day');
        ELSE
            PERFORM walpost.note_left(parent, targets[i], 'detached', days[i] + interval '1 day'), walpost.share_readers(parent, targets[i]);
        END IF;
        RETURN QUERY SELECT 'moved', format('%s %s to %s', counts[i], CASE counts[i] WHEN 1 THEN 'row' ELSE 'rows' END, targets[i]);
    END LOOP;
END
$function$;

CREATE FUNCTION walpost.drop_if_empty(aside regclass)
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $function$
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

REVOKE ALL ON FUNCTION walpost.ranges, walpost.is_uncovered, walpost.days_in, walpost.columns_of, walpost.move_day, walpost.lock_outbox,
    walpost.share_readers, walpost.set_aside, walpost.table_for, walpost.move_days, walpost.drop_if_empty FROM PUBLIC;
