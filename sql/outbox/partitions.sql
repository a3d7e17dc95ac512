-- Has pg_partman make a partition for today and each of the next seven days, and a default partition.
DECLARE
    partman       text;
    partman_major int;
    parent        text := (SELECT n.nspname || '.' || c.relname
                           FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
                           WHERE c.oid = {{table_literal}}::regclass);
BEGIN
    IF NOT EXISTS (SELECT FROM pg_extension WHERE extname = 'pg_partman') THEN
        CREATE SCHEMA IF NOT EXISTS partman;
        CREATE EXTENSION pg_partman SCHEMA partman;
    END IF;
    SELECT extnamespace::regnamespace, split_part(extversion, '.', 1) INTO partman, partman_major
    FROM pg_extension WHERE extname = 'pg_partman';

    EXECUTE format(
        'SELECT %s.create_parent(%L, ''created_at'', %s,
                                 p_premake => 7, p_start_partition => %L, p_jobmon => false)',
        partman, parent,
        CASE WHEN partman_major >= 5 THEN '''1 day''' ELSE '''native'', ''daily''' END,
        current_date);
    -- Only walpost.maintain() knows when a partition may go, so pg_partman's own maintenance is off.
    EXECUTE format(
        'UPDATE %s.part_config SET automatic_maintenance = ''off'', infinite_time_partitions = true
         WHERE parent_table = %L',
        partman, parent);
    INSERT INTO walpost.retention (outbox, detach_after) VALUES ({{table_literal}}::regclass, '3 days');
    -- walpost.note_partitions() would do this too, but only the schema's owner may call it.
    INSERT INTO walpost.partitions (relation, name, outbox, state)
    SELECT c.oid, format('%I.%I', nspname, relname), inhparent, 'attached'
    FROM pg_inherits JOIN pg_class c ON c.oid = inhrelid JOIN pg_namespace n ON n.oid = relnamespace
    WHERE inhparent = {{table_literal}}::regclass;

    -- walpost.maintain() deletes the rows that it moves out of the default partition. Without a replica
    -- identity, a publication that publishes deletes would make that fail.
    EXECUTE format('ALTER TABLE %s REPLICA IDENTITY FULL',
                   (SELECT partdefid::regclass FROM pg_partitioned_table WHERE partrelid = {{table_literal}}::regclass));
END;
