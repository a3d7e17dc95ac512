-- Parked events. Under `--on-poison park`, an event that cannot be sent is stored here, and later events
-- of its key are stored behind it, so that the stream goes on and the key stays in order. The events
-- that wait together form a parked queue. To release them is to send them and delete their rows.
--
-- An event's position is text that sorts in commit order under the "C" collation.

-- One row for each slot. A change to the slot's parked events locks this row first. The row is kept
-- when its pipeline is deleted, so that the next pipeline on the slot inherits the parked events.
IF 'parking' = ANY (new_tables) THEN
    CREATE TABLE walpost.parking (
        pipeline  uuid PRIMARY KEY,
        slot      text NOT NULL UNIQUE,
        -- The walsender pid of the last leader that called walpost.take_parking().
        leader    int NOT NULL DEFAULT 0,
        -- Counts the leaders' writes, so that walpost notices when a failover has lost one.
        revision  bigint NOT NULL DEFAULT 0,
        -- Counts the calls of walpost.decide() and walpost.retry_topics().
        -- The leader watches it to learn of new decisions.
        decisions bigint NOT NULL DEFAULT 0,
        -- Every event up to this position is delivered or stored in these tables. If the slot streams
        -- such an event again, the leader passes over it.
        settled   text COLLATE "C",
        -- How far the slot may be confirmed (ConfirmLimit in the Rust code): to the first WAL position
        -- at once, and to the second when the stream has reached the third. Past that limit, a failover
        -- could keep the confirmation of an event and lose the commit that parked it.
        leeway    pg_lsn[] NOT NULL DEFAULT '{0/0,0/0,0/0}',
        -- The highest position that has been stored in walpost.parked or walpost.outcomes.
        newest    text COLLATE "C"
    );
    GRANT SELECT ON walpost.parking TO PUBLIC;
END IF;

-- One row for each parked event.
IF 'parked' = ANY (new_tables) THEN
    CREATE TABLE walpost.parked (
        pipeline    uuid,
        position    text COLLATE "C",
        -- The id of the event's parked queue (ParkedQueueId in the Rust code). It is a hash of the topic
        -- and key, of the position if the event has no key, or of the topic if the whole topic waits.
        unit        bytea NOT NULL,
        topic       bytea NOT NULL,
        key         bytea,
        event_id    bytea,
        -- Names and values in turn, each after its length in four bytes. A length of -1 means null.
        -- A null name marks a setting of the Kafka record, such as partition=3 or value-subject=orders-Made,
        -- instead of a header. The key and the payload are stored before any encoding against a schema.
        headers     bytea NOT NULL,
        payload     bytea,
        -- Whether the event waits for an operator's decision. Until then, neither it nor a later event
        -- of its queue is released.
        is_stuck    boolean NOT NULL,
        -- Why it could not be sent. It is NULL for an event that only waits behind another.
        cause       text,
        -- The part of the event that can never be sent as it is stored (UnsendablePart in the Rust code).
        -- With 'size', the payload was too large to keep.
        flaw        text CHECK (flaw IN ('topic', 'headers', 'size')),
        -- What the leader does with the event when it releases it.
        action      text NOT NULL DEFAULT 'send' CHECK (action IN ('send', 'skip', 'dead-letter')),
        -- A payload that an operator has given, to be sent instead of the original.
        replacement bytea,
        parked_at   timestamptz NOT NULL DEFAULT now(),
        -- Why its dead letter could not be sent. Until the next decision, this is shown in place of `cause`.
        dead_letter_failure text,
        PRIMARY KEY (pipeline, position)
    );
    CREATE INDEX ON walpost.parked (pipeline, unit, position);
    CREATE INDEX ON walpost.parked (pipeline, unit, position) WHERE is_stuck;
END IF;

-- The events that did not reach their topic as they were written, because they were skipped,
-- dead-lettered or sent with a replacement payload.
IF 'outcomes' = ANY (new_tables) THEN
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
END IF;

-- The audit log of operators' decisions, with one row for each event that a decision changed.
IF 'actions' = ANY (new_tables) THEN
    CREATE TABLE walpost.actions (
        id             bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        pipeline       uuid NOT NULL,
        position       text COLLATE "C" NOT NULL,
        event_id       bytea,
        action         text NOT NULL,
        -- The hash of the replacement payload, if one was given.
        payload_sha256 bytea,
        role           text NOT NULL DEFAULT session_user,
        -- The operator's name as the client gave it. Unlike the role, it is not authenticated.
        operator       text,
        at             timestamptz NOT NULL DEFAULT now(),
        -- It is set only where the leader has retried a whole topic. That takes one row, for the first event.
        topic          bytea
    );
END IF;
