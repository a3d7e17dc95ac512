-- Version 2: parked events, and aggregate versions.
-- A publication of all tables would refuse the update otherwise.
ALTER TABLE walpost.schema_version REPLICA IDENTITY FULL;
UPDATE walpost.schema_version SET version = 2;

-- One row for each slot, which every change to its parked events locks first. It outlives the
-- pipeline record, so that the next record of that slot inherits what is parked.
CREATE TABLE walpost.parking (
    pipeline  uuid PRIMARY KEY,
    slot      text NOT NULL UNIQUE,
    -- The walsender of the last process to take the parked events over.
    leader    int NOT NULL DEFAULT 0,
    -- Counts the leaders' writes, so that one that a failover has lost is noticed.
    revision  bigint NOT NULL DEFAULT 0,
    -- Counts the operators' commands. The leader watches it.
    decisions bigint NOT NULL DEFAULT 0,
    -- Every event up to this position is delivered or stored here, and is not streamed again.
    settled   text COLLATE "C",
    -- The slot may go to the first at once, and to the second when a stream has reached the third.
    leeway    pg_lsn[] NOT NULL DEFAULT '{0/0,0/0,0/0}',
    -- The last position that is stored here.
    newest    text COLLATE "C"
);

CREATE TABLE walpost.parked (
    pipeline    uuid,
    position    text COLLATE "C",
    -- A hash of the topic and key, or of a whole topic. It is blocked from its first row on.
    unit        bytea NOT NULL,
    topic       bytea NOT NULL,
    key         bytea,
    event_id    bytea,
    -- Names and values in turn, each after its length in four bytes; -1 is a null value.
    -- A null name brings a setting of the record, such as partition=3.
    headers     bytea NOT NULL,
    payload     bytea,
    -- Neither this row nor a later one of its unit is released until an operator has decided.
    is_stuck    boolean NOT NULL,
    cause       text,
    -- What keeps it from ever being sent as it is stored. With 'size' the payload was not kept.
    flaw        text CHECK (flaw IN ('topic', 'headers', 'size')),
    action      text NOT NULL DEFAULT 'send' CHECK (action IN ('send', 'skip', 'dead-letter')),
    replacement bytea,
    parked_at   timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (pipeline, position)
);
CREATE INDEX ON walpost.parked (pipeline, unit, position);
CREATE INDEX ON walpost.parked (pipeline, unit, position) WHERE is_stuck;

-- The events that their topic has not got as they were written.
CREATE TABLE walpost.outcomes (
    pipeline uuid,
    position text COLLATE "C",
    topic    bytea NOT NULL,
    key      bytea,
    event_id bytea,
    outcome  text NOT NULL CHECK (outcome IN ('skip', 'dead-letter', 'replace')),
    cause    text,
    at       timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (pipeline, position)
);

-- What operators have decided.
CREATE TABLE walpost.actions (
    id             bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    pipeline       uuid NOT NULL,
    position       text COLLATE "C" NOT NULL,
    event_id       bytea,
    action         text NOT NULL,
    payload_sha256 bytea,
    role           text NOT NULL DEFAULT session_user,
    -- As the client gives it.
    operator       text,
    at             timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE walpost.aggregate_versions (aggregate text PRIMARY KEY, version bigint NOT NULL);

-- Counts from 1 for each aggregate. Its row stays locked until the caller's transaction ends, so versions
-- follow commit order, and a rollback leaves no gap.
CREATE FUNCTION walpost.next_version(aggregate text)
RETURNS bigint LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $function$
    INSERT INTO walpost.aggregate_versions AS v VALUES (next_version.aggregate, 1)
    ON CONFLICT (aggregate) DO UPDATE SET version = v.version + 1 RETURNING version
$function$;

-- Retries, skips, dead-letters or replaces the parked event at a position, or those of a topic, or
-- all. It leaves alone what the leader may be sending: the rows before a unit's first stuck one.
-- A retry of many keeps what was decided for each: a dead letter that failed is tried again as one.
CREATE FUNCTION walpost.decide(slot_name text, verdict text, at_position text, of_topic bytea, new_payload bytea, who text)
RETURNS bigint LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $function$
    UPDATE walpost.parking SET decisions = decisions + 1 WHERE slot = slot_name;
    WITH blocked AS MATERIALIZED (
        SELECT pipeline, unit, min(position) AS since FROM walpost.parked JOIN walpost.parking USING (pipeline)
        WHERE slot = slot_name AND is_stuck GROUP BY 1, 2
    ), changed AS (
        UPDATE walpost.parked p
        SET is_stuck = false,
            action = CASE WHEN verdict = 'retry' AND at_position IS NULL THEN action
                          WHEN verdict IN ('retry', 'replace') THEN 'send' ELSE verdict END,
            replacement = CASE WHEN verdict = 'replace' THEN new_payload ELSE replacement END
        FROM blocked b
        WHERE (p.pipeline, p.unit) = (b.pipeline, b.unit) AND position >= since
          AND (at_position IS NULL OR position = at_position) AND (of_topic IS NULL OR topic = of_topic)
          AND CASE verdict
              WHEN 'retry' THEN (is_stuck OR position = at_position AND action <> 'send')
                                AND (flaw IS NULL OR replacement IS NOT NULL OR at_position IS NULL AND action <> 'send')
              WHEN 'replace' THEN position = at_position AND new_payload IS NOT NULL AND flaw IS DISTINCT FROM 'topic'
              ELSE true END
        RETURNING p.pipeline, position, event_id
    ), recorded AS (
        INSERT INTO walpost.actions (pipeline, position, event_id, action, payload_sha256, operator)
        SELECT *, verdict, sha256(new_payload), who FROM changed
    )
    SELECT count(*) FROM changed
$function$;

REVOKE ALL ON FUNCTION walpost.next_version, walpost.decide FROM PUBLIC;
GRANT SELECT ON walpost.parking TO PUBLIC;
