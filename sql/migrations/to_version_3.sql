-- Changes what version 2 had. The tables and functions that version 3 added come from their definitions.

-- schema/pipeline.sql says what these columns hold.
ALTER TABLE walpost.pipelines ADD gap text, ADD failover boolean, ADD layout text, ADD backfill text;
ALTER TABLE walpost.progress ADD horizon xid8, ADD noted_by xid8;

-- pg_replication_slots has the column `failover` only from Postgres 17, so it is read through JSON.
UPDATE walpost.pipelines SET failover = (to_jsonb(s) ->> 'failover')::bool
FROM pg_replication_slots s WHERE slot_name = slot;

-- The function has gained two arguments, so its definition would not replace this one.
DROP FUNCTION walpost.note_progress(uuid, int, text, pg_lsn, boolean);
