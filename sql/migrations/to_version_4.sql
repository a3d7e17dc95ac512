-- Changes what version 3 had. The functions and triggers that version 4 added come from their definitions.

-- schema/pipeline.sql says what these columns hold.
ALTER TABLE walpost.pipelines ADD settings json;
ALTER TABLE walpost.pipelines
    ADD database_oid oid, ADD server_started_at timestamptz, ADD claimed_on timestamptz,
    ADD claims bigint NOT NULL DEFAULT 0, ADD is_fresh boolean NOT NULL DEFAULT false;

-- This may be a copy already, so only what is certain is filled in. The next leader notes the rest.
UPDATE walpost.pipelines
SET database_oid = (SELECT datoid FROM pg_replication_slots WHERE slot_name = slot),
    server_started_at = CASE WHEN created_at > started THEN started END,
    claimed_on = CASE WHEN created_at > started THEN started END
FROM pg_control_system(), pg_postmaster_start_time() started WHERE system_id = system_identifier;
