-- Step 2 of 2: the replication slot and the pipeline record. Give this step a transaction of its
-- own, after step 1 has committed: Postgres makes no slot in a transaction that has written.
DO $walpost$
DECLARE
    is_new  boolean := NOT EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = {{slot}});
    horizon xid8;
BEGIN
    IF EXISTS (SELECT FROM walpost.pipelines WHERE slot = {{slot}}) THEN
        IF is_new THEN
            RAISE 'replication slot % is gone, and a new one would hide the gap', {{slot}};
        END IF;
        RETURN;
    END IF;

    -- Making a slot waits for every transaction that has written, in any database.
    PERFORM set_config('lock_timeout', {{lock_timeout}}, true);
    IF is_new THEN
        horizon := pg_snapshot_xmin(pg_current_snapshot());
        PERFORM pg_create_logical_replication_slot({{slot}}, 'pgoutput');
    END IF;

    BEGIN
        INSERT INTO walpost.pipelines (slot, table_oid, table_name, publication, horizon)
        SELECT {{slot}}, c.oid, format('%I.%I', n.nspname, c.relname), {{publication_literal}}, horizon
        FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
        WHERE c.oid = {{table_literal}}::regclass;
    EXCEPTION WHEN OTHERS OR query_canceled THEN
        -- A rollback does not undo a slot, and one that nobody reads fills the disk with WAL.
        IF is_new THEN
            PERFORM pg_drop_replication_slot({{slot}});
        END IF;
        RAISE;
    END;
END
$walpost$;
