-- Finding, tracking and locking the partitions of an outbox.

-- Each attached partition with its time range. The default partition has no range, and is left out.
CREATE OR REPLACE FUNCTION walpost.ranges(parent regclass)
RETURNS TABLE (child regclass, span tstzrange)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $function$
    SELECT oid, tstzrange(nullif(btrim(bounds[1], ''''), 'MINVALUE')::timestamptz,
                          nullif(btrim(bounds[2], ''''), 'MAXVALUE')::timestamptz)
    FROM pg_inherits JOIN pg_class ON oid = inhrelid,
         regexp_match(pg_get_expr(relpartbound, oid), 'FROM \((.*)\) TO \((.*)\)') bounds
    WHERE inhparent = parent AND bounds IS NOT NULL
$function$;

-- Whether no attached partition covers any part of the day.
CREATE OR REPLACE FUNCTION walpost.is_uncovered(parent regclass, day timestamptz)
RETURNS boolean
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $function$
    SELECT NOT EXISTS (SELECT FROM walpost.ranges(parent) WHERE span && tstzrange(day, day + interval '1 day'))
$function$;

-- Notes in walpost.partitions that a table is out of the outbox as of this transaction.
CREATE OR REPLACE FUNCTION walpost.note_left(parent regclass, child regclass, new_state text, ends timestamptz)
RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $function$
    INSERT INTO walpost.partitions
    VALUES (child, child::text, parent, new_state, ends, pg_current_xact_id(), pg_current_wal_insert_lsn())
    ON CONFLICT (relation) DO UPDATE
    SET (name, outbox, state, ends_at, left_by, left_at)
        = (excluded.name, parent, new_state, ends, excluded.left_by, excluded.left_at)
$function$;

-- Brings walpost.partitions up to date with the catalog. It writes only if something has changed.
CREATE OR REPLACE FUNCTION walpost.note_partitions(parent regclass)
RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $function$
    INSERT INTO walpost.partitions (relation, name, outbox, state)
    SELECT relid, relid::text, parent, 'attached'
    FROM pg_partition_tree(parent) JOIN pg_class ON oid = relid WHERE relkind = 'r' AND level > 0
    EXCEPT SELECT relation, name, outbox, state FROM walpost.partitions
    ON CONFLICT (relation) DO UPDATE
    SET name = excluded.name, outbox = parent, state = 'attached', left_by = NULL, left_at = NULL;

    UPDATE walpost.partitions SET state = 'left', left_by = pg_current_xact_id(), left_at = pg_current_wal_insert_lsn()
    WHERE outbox = parent AND state = 'attached' AND relation NOT IN (SELECT relid FROM pg_partition_tree(parent))
$function$;

-- Locks the outbox and the given partitions, before an ATTACH or a DETACH. The application's inserts
-- wait from here until the commit, so every later lock is given only 20 ms.
CREATE OR REPLACE FUNCTION walpost.lock_outbox(parent regclass, children regclass[])
RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $function$
BEGIN
    -- The outbox is locked first. An insert that waited only for the default partition would already
    -- have chosen that partition, and would fail once its day had a partition of its own.
    EXECUTE format('LOCK TABLE ONLY %s', parent);
    PERFORM set_config('lock_timeout', '20ms', true);
    EXECUTE format('LOCK TABLE ONLY %s', array_to_string(parent || children, ', ONLY '));
    -- On Postgres 14, a running stream overlooks an ATTACH or a DETACH until some publication changes.
    IF current_setting('server_version_num')::int < 150000 THEN
        CREATE PUBLICATION walpost_refresh;
        DROP PUBLICATION walpost_refresh;
    END IF;
END
$function$;

-- Grants SELECT on a table that leaves the outbox to every role that may read the outbox. If the
-- outbox has row security it grants nothing, because the policies would not apply to that table.
CREATE OR REPLACE FUNCTION walpost.share_readers(parent regclass, child regclass)
RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $function$
DECLARE
    reader text;
BEGIN
    FOR reader IN
        SELECT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
        FROM pg_class, aclexplode(relacl) WHERE oid = parent AND privilege_type = 'SELECT' AND NOT relrowsecurity
    LOOP
        EXECUTE format('GRANT SELECT ON %s TO %s', child, reader);
    END LOOP;
END
$function$;
