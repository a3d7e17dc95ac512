-- A partition for each day, a week ahead, and a default partition.
DECLARE
    partman text;
    major   int;
    parent  text := (SELECT n.nspname || '.' || c.relname
                     FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
                     WHERE c.oid = {{table_literal}}::regclass);
BEGIN
    IF NOT EXISTS (SELECT FROM pg_extension WHERE extname = 'pg_partman') THEN
        CREATE SCHEMA IF NOT EXISTS partman;
        CREATE EXTENSION pg_partman SCHEMA partman;
    END IF;
    SELECT extnamespace::regnamespace, split_part(extversion, '.', 1) INTO partman, major
    FROM pg_extension WHERE extname = 'pg_partman';

    EXECUTE format(
        'SELECT %s.create_parent(%L, ''created_at'', %s,
                                 p_premake => 7, p_start_partition => %L, p_jobmon => false)',
        partman, parent,
        CASE WHEN major >= 5 THEN '''1 day''' ELSE '''native'', ''daily''' END,
        current_date);
    EXECUTE format(
        'UPDATE %s.part_config
         SET retention = %L, retention_keep_table = true, infinite_time_partitions = true
         WHERE parent_table = %L',
        partman, {{detach_after}}, parent);
END;
