-- Finding, tracking and locking the partitions of an outbox.

-- Each attached partition with its time range. The default partition has no range, and is left out.
CREATE OR REPLACE FUNCTION walpost.ranges(parent regclass)
RETURNS TABLE (child regclass, span tstzrange)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $function$
    SELECT oid, tstzrange(nullif(btrim(bounds[1], ''''), 'MINVALUE')::timestamptz,
                          nullif(btrim(bounds[2], ''''), 'MAXVALUE')::timestamptz)
    FROM pg_inherits JOIN pg_class ON oid = inhrelid,
         regexp_match(pg_get_expr(relpartbound, oid), 'FROM [(](.*)[)] TO [(](.*)[)]') bounds
    WHERE inhparent = parent AND bounds IS NOT NULL
$function$;

-- When the next day begins. A day that has no midnight, because the clocks skip it, begins an hour later.
-- So this is not always `day + interval '1 day'`.
CREATE OR REPLACE FUNCTION walpost.end_of(day timestamptz)
RETURNS timestamptz
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $function$
    SELECT (day::date + 1)::timestamptz
$function$;

-- The part of a day that no attached partition covers. It is NULL if there is none, or several.
CREATE OR REPLACE FUNCTION walpost.uncovered_part(parent regclass, day timestamptz)
RETURNS tstzrange
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $function$
    SELECT range_merge(parts)
    FROM (SELECT multirange(tstzrange(day, walpost.end_of(day))) - coalesce(range_agg(span), '{}')
          FROM walpost.ranges(parent)) uncovered(parts)
    WHERE NOT isempty(parts) AND parts @> range_merge(parts)
$function$;

-- Whether the day needs a partition.
CREATE OR REPLACE FUNCTION walpost.is_uncovered(parent regclass, day timestamptz)
RETURNS boolean
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $function$
    SELECT walpost.uncovered_part(parent, day) IS NOT NULL
$function$;

-- The name of the column by which an outbox is partitioned. The argument is the outbox, or one of its
-- tables in walpost.partitions.
CREATE OR REPLACE FUNCTION walpost.partition_key(member regclass)
RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $function$
    SELECT attname::text FROM pg_partitioned_table JOIN pg_attribute ON (attrelid, attnum) = (partrelid, partattrs[0])
    WHERE partrelid = coalesce((SELECT outbox FROM walpost.partitions WHERE relation = member), member)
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
    UPDATE walpost.partitions stored SET name = present_name FROM (
        {{>known_partitions.sql}}
    ) known
    WHERE known.relation = stored.relation AND known.outbox = parent AND present_name <> known.name;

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

-- Gives a table that maintenance has made to the outbox's owner, who could otherwise not alter the outbox.
-- Postgres refuses that if the owner may not create tables in the schema, and the table then stays as it is.
CREATE OR REPLACE FUNCTION walpost.share_owner(parent regclass, child regclass)
RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $function$
BEGIN
    EXECUTE format('ALTER TABLE %s OWNER TO %s', child, (SELECT relowner::regrole FROM pg_class WHERE oid = parent));
EXCEPTION WHEN insufficient_privilege THEN
    RETURN;
END
$function$;
