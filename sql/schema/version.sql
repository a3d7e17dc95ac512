-- The schema itself, and a table whose one row holds the version of the schema's format.
IF 'schema_version' = ANY (new_tables) THEN
    IF to_regnamespace('walpost') IS NULL THEN
        CREATE SCHEMA walpost;
    END IF;
    IF old_version = 0 THEN
        GRANT USAGE ON SCHEMA walpost TO PUBLIC;
    END IF;

    CREATE TABLE walpost.schema_version (version int NOT NULL);
    -- A publication of all tables would refuse an update otherwise, as the table has no primary key.
    ALTER TABLE walpost.schema_version REPLICA IDENTITY FULL;
    GRANT SELECT ON walpost.schema_version TO PUBLIC;
END IF;
-- The default tells the version where the row is lost, as it is in a dump without data.
IF old_version < {{schema_version}} OR 'schema_version' = ANY (new_tables) THEN
    ALTER TABLE walpost.schema_version ALTER version SET DEFAULT {{schema_version}};
END IF;
