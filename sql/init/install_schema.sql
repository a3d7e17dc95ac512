-- Creates the walpost schema, or upgrades an older one. A current or newer schema is not touched.
DECLARE
    -- The version that the schema had before this ran, or 0 for a new schema.
    old_version   int;
    -- The functions that it had, whose privileges are left as they are.
    old_functions oid[] := ARRAY(SELECT oid FROM pg_proc WHERE pronamespace = to_regnamespace('walpost'));
BEGIN
    {{>schema/version.sql}}

    old_version := (SELECT version FROM walpost.schema_version);

    IF old_version = 1 THEN
        {{>migrations/to_version_2.sql}}
    END IF;

    IF old_version BETWEEN 1 AND 2 THEN
        {{>migrations/to_version_3.sql}}
    END IF;

    IF old_version BETWEEN 1 AND 3 THEN
        {{>migrations/to_version_4.sql}}
    END IF;

    -- The definitions create each table that the old version lacked, and replace every function and trigger.
    IF old_version < {{schema_version}} THEN
        UPDATE walpost.schema_version SET version = {{schema_version}};

        {{>schema/trust.sql}}

        {{>schema/pipeline.sql}}

        {{>schema/horizon.sql}}

        {{>schema/aggregate_versions.sql}}

        {{>schema/parking/tables.sql}}

        {{>schema/parking/leader.sql}}

        {{>schema/parking/operator.sql}}

        {{>schema/retention/tables.sql}}

        {{>schema/retention/partitions.sql}}

        {{>schema/retention/partman.sql}}

        {{>schema/retention/drop.sql}}

        {{>schema/retention/delete.sql}}

        {{>schema/retention/default_partition.sql}}

        {{>schema/retention/maintain.sql}}

        {{>schema/status.sql}}

        {{>schema/function_privileges.sql}}
    END IF;
END;
