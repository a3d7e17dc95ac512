-- Version 3: what is known of an outbox's partitions, and when they may go.

-- The outboxes that init has partitioned. Ages count from a partition's end.
CREATE TABLE walpost.retention (
    outbox       regclass PRIMARY KEY,
    detach_after interval NOT NULL,
    -- NULL keeps detached partitions.
    drop_after   interval,
    -- A partition holds one day of this zone.
    time_zone    text NOT NULL DEFAULT current_setting('TimeZone')
);

-- Each table that has held an outbox's rows, until it is gone and they are known to be delivered.
-- It counts as gone unless its name and its oid both fit, so no other table is ever taken for it.
CREATE TABLE walpost.partitions (
    relation regclass PRIMARY KEY,
    name     text NOT NULL,
    outbox   regclass NOT NULL,
    -- 'left' was detached or dropped by somebody else. 'aside' is a former default partition.
    state    text NOT NULL CHECK (state IN ('attached', 'detached', 'left', 'aside')),
    ends_at  timestamptz,
    -- Every commit of its rows is before this transaction's end, and before this position.
    left_by  xid8,
    left_at  pg_lsn,
    -- The deletes in its statistics that only moved a row.
    moved    bigint NOT NULL DEFAULT 0
);

CREATE FUNCTION walpost.note_left(parent regclass, child regclass, new_state text, ends timestamptz)
RETURNS void LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $function$
    INSERT INTO walpost.partitions
    VALUES (child, child::text, parent, new_state, ends, pg_current_xact_id(), pg_current_wal_insert_lsn())
    ON CONFLICT (relation) DO UPDATE
    SET (name, outbox, state, ends_at, left_by, left_at) = (excluded.name, parent, new_state, ends, excluded.left_by, excluded.left_at)
$function$;

-- It writes only when something has changed.
CREATE FUNCTION walpost.note_partitions(parent regclass)
RETURNS void LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $function$
    INSERT INTO walpost.partitions (relation, name, outbox, state)
    SELECT relid, relid::text, parent, 'attached' FROM pg_partition_tree(parent) JOIN pg_class ON oid = relid WHERE relkind = 'r' AND level > 0
    EXCEPT SELECT relation, name, outbox, state FROM walpost.partitions
    ON CONFLICT (relation) DO UPDATE
    SET name = excluded.name, outbox = parent, state = 'attached', left_by = NULL, left_at = NULL;

    UPDATE walpost.partitions SET state = 'left', left_by = pg_current_xact_id(), left_at = pg_current_wal_insert_lsn()
    WHERE outbox = parent AND state = 'attached' AND relation NOT IN (SELECT relid FROM pg_partition_tree(parent))
$function$;

CREATE FUNCTION walpost.pipelines_of(parent regclass)
RETURNS SETOF walpost.pipelines LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $function$
    SELECT * FROM walpost.pipelines WHERE table_oid = parent OR table_name = parent::text
$function$;

-- Why the outbox's rows must stay where they are, or NULL.
CREATE FUNCTION walpost.reason_to_hold(parent regclass)
RETURNS text LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $function$
DECLARE
    one record;
BEGIN
    -- To detach it would hide it from the leader's check.
    FOR one IN SELECT relid FROM pg_partition_tree(parent) JOIN pg_class ON oid = relid WHERE relpersistence = 'u' OR relkind = 'f' LOOP
        RETURN format('the rows of %s are not streamed', one.relid);
    END LOOP;
    FOR one IN SELECT * FROM walpost.pipelines_of(parent)
               LEFT JOIN pg_replication_slots ON slot_name = slot AND database = current_database() LOOP
        -- The ceiling is read after the slot, as a leader raises it before it moves the slot.
        IF one.slot_name IS NULL THEN
            RETURN format('slot "%s" is missing', one.slot);
        ELSIF one.wal_status = 'lost' THEN
            RETURN format('slot "%s" has lost its WAL', one.slot);
        ELSIF one.gap IS NOT NULL OR one.system_id <> (SELECT system_identifier FROM pg_control_system())
           OR one.fingerprint IS DISTINCT FROM walpost.publication_entry(one.publication, parent::text)
           OR one.confirmed_flush_lsn > (SELECT ceiling FROM walpost.progress WHERE pipeline = one.id) THEN
            RETURN format('slot "%s" has a gap', one.slot);
        END IF;
    END LOOP;
    RETURN CASE WHEN NOT FOUND THEN 'no slot is recorded for the table' END;
END
$function$;

-- Drops what is old enough and delivered by every pipeline. A parked event is not delivered, and its
-- position does not tell its partition, so it holds each one that was attached when it was committed.
CREATE FUNCTION walpost.drop_delivered(parent regclass, drop_after interval)
RETURNS TABLE (action text, detail text) LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $function$
DECLARE
    one record;
BEGIN
    FOR one IN
        SELECT *, NOT EXISTS (SELECT FROM pg_class WHERE oid = relation AND relation::text = name) AS is_gone
        FROM walpost.partitions WHERE outbox = parent AND state <> 'attached' ORDER BY ends_at
    LOOP
        CONTINUE WHEN (one.is_gone OR one.state = 'detached' AND one.ends_at < now() - drop_after) IS NOT TRUE;
        IF EXISTS (SELECT FROM walpost.pipelines_of(parent) p JOIN walpost.progress g ON pipeline = id
                   WHERE (coalesce(g.horizon, p.horizon) > one.left_by) IS NOT TRUE) THEN
            RETURN QUERY SELECT 'kept', one.name || ', until its rows are known to be delivered' WHERE NOT one.is_gone;
        ELSIF one.is_gone THEN
            DELETE FROM walpost.partitions WHERE relation = one.relation;
        ELSIF EXISTS (SELECT FROM walpost.pipelines_of(parent) JOIN walpost.parking USING (slot) JOIN walpost.parked USING (pipeline)
                      WHERE substr(position, 6, 16) <= upper(lpad(to_hex((one.left_at - '0/0')::bigint), 16, '0'))) THEN
            RETURN QUERY SELECT 'kept', one.name || ', while events from before its detaching are parked';
        ELSE
            BEGIN
                EXECUTE format('DROP TABLE %s', one.relation);
                DELETE FROM walpost.partitions WHERE relation = one.relation;
                RETURN QUERY SELECT 'dropped', one.name;
            EXCEPTION WHEN lock_not_available OR dependent_objects_still_exist THEN
                RETURN QUERY SELECT 'kept', one.name || ': ' || SQLERRM;
            END;
        END IF;
    END LOOP;
END
$function$;

REVOKE ALL ON FUNCTION walpost.note_left, walpost.note_partitions, walpost.pipelines_of, walpost.reason_to_hold,
    walpost.drop_delivered FROM PUBLIC;
GRANT SELECT ON walpost.retention, walpost.partitions TO PUBLIC;
