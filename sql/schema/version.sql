-- The schema itself, and a table whose one row holds the version of the schema's format.
IF to_regclass('walpost.schema_version') IS NULL THEN
    CREATE SCHEMA IF NOT EXISTS walpost;
    GRANT USAGE ON SCHEMA walpost TO PUBLIC;

    CREATE TABLE walpost.schema_version (version int NOT NULL);
    -- A publication of all tables would refuse an update otherwise, as the table has no primary key.
    ALTER TABLE walpost.schema_version REPLICA IDENTITY FULL;
    GRANT SELECT ON walpost.schema_version TO PUBLIC;

    -- Version 0 means that the schema is empty. The same transaction goes on to fill it.
    INSERT INTO walpost.schema_version VALUES (0);
END IF;
