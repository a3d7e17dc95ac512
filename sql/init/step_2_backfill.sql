-- With a backfill, this takes the place of the slot's step. The record's gap keeps every reader from
-- starting until the backfill has sent its rows and made the slot.
WITH recorded AS (
    INSERT INTO walpost.pipelines (slot, system_id, table_oid, table_name, publication, fingerprint, gap, backfill)
    SELECT {{slot}}, system_identifier, c.oid, format('%I.%I', n.nspname, c.relname), {{publication_literal}}, '', {{unfinished}}, {{backfill}}
    FROM pg_control_system(), pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.oid = {{table_literal}}::regclass
    ON CONFLICT (slot) DO NOTHING RETURNING id
)
INSERT INTO walpost.progress (pipeline) TABLE recorded;

UPDATE walpost.pipelines SET backfill = {{backfill}}, failover = {{failover}}
WHERE slot = {{slot}} AND gap = {{unfinished}};
