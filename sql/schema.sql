-- walpost's own records.
CREATE SCHEMA IF NOT EXISTS walpost;

CREATE TABLE walpost.schema_version (version int NOT NULL);
INSERT INTO walpost.schema_version VALUES (1);

-- One row for each slot. It is how walpost knows that a slot went missing.
CREATE TABLE walpost.pipelines (
    slot        text PRIMARY KEY,
    id          uuid NOT NULL UNIQUE DEFAULT gen_random_uuid(),
    table_oid   oid NOT NULL,
    table_name  text NOT NULL,
    publication text NOT NULL,
    delivery    text NOT NULL DEFAULT 'at-least-once',
    -- The first part of each event's position.
    epoch       int NOT NULL DEFAULT 1 CHECK (epoch BETWEEN 1 AND 65535),
    -- No transaction below this one has events still to be sent. NULL when that is not known.
    horizon     xid8,
    created_at  timestamptz NOT NULL DEFAULT now()
);

-- Nothing here is secret, and any role that may stream must be able to read it.
GRANT USAGE ON SCHEMA walpost TO PUBLIC;
GRANT SELECT ON walpost.schema_version, walpost.pipelines TO PUBLIC;
