-- walpost's own records.
CREATE SCHEMA IF NOT EXISTS walpost;

CREATE TABLE walpost.schema_version (version int NOT NULL);
INSERT INTO walpost.schema_version VALUES (1);

-- One row for each slot. It is how walpost knows that a slot went missing, or a publication changed.
CREATE TABLE walpost.pipelines (
    slot        text PRIMARY KEY,
    id          uuid NOT NULL UNIQUE DEFAULT gen_random_uuid(),
    system_id   bigint NOT NULL,
    table_oid   oid NOT NULL,
    table_name  text NOT NULL,
    publication text NOT NULL,
    fingerprint text NOT NULL,
    delivery    text NOT NULL DEFAULT 'at-least-once' CHECK (delivery IN ('at-least-once', 'exactly-once')),
    -- The first part of each event's position.
    epoch       int NOT NULL DEFAULT 1 CHECK (epoch BETWEEN 1 AND 65535),
    -- No transaction below this one has events still to be sent. NULL when that is not known.
    horizon     xid8,
    created_at  timestamptz NOT NULL DEFAULT now()
);

-- walpost never confirms past the ceiling, so a slot beyond it was moved or made by something else.
CREATE TABLE walpost.progress (
    pipeline uuid PRIMARY KEY REFERENCES walpost.pipelines (id) ON DELETE CASCADE,
    -- NULL for an adopted slot, until it has had a leader.
    ceiling  pg_lsn
);

-- Raises the ceiling and records the mode. Only the role whose walsender holds the slot can:
-- for anyone else it changes nothing, and gives NULL.
CREATE FUNCTION walpost.note_progress(pipeline_id uuid, walsender int, mode text, reached pg_lsn, is_last boolean)
RETURNS boolean LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $function$
    WITH led AS (
        SELECT p.id FROM walpost.pipelines p
        JOIN pg_replication_slots s ON s.slot_name = p.slot AND s.active_pid = walsender
        JOIN pg_stat_get_activity(walsender) a ON pg_get_userbyid(a.usesysid) = session_user
        WHERE p.id = pipeline_id
    ), switched AS (
        UPDATE walpost.pipelines SET delivery = mode WHERE id IN (TABLE led) AND delivery <> mode
    )
    -- The margin holds the WAL of one such update for each pipeline, or idle slots would chase
    -- those for ever. A leader that stops gives it up.
    UPDATE walpost.progress
    SET ceiling = CASE WHEN is_last THEN greatest(ceiling - margin, reached)
                       ELSE greatest(ceiling, reached + margin) END
    FROM (SELECT 224 * count(*) FROM pg_replication_slots WHERE active AND plugin = 'pgoutput') slots(margin)
    WHERE pipeline IN (TABLE led) RETURNING true
$function$;

-- Nothing here is secret, and any role that may stream must be able to use it.
GRANT USAGE ON SCHEMA walpost TO PUBLIC;
GRANT SELECT ON walpost.schema_version, walpost.pipelines, walpost.progress TO PUBLIC;
GRANT EXECUTE ON FUNCTION walpost.note_progress TO PUBLIC;
