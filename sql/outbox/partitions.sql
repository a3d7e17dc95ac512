-- Has pg_partman make a partition for today and each of the next seven days, and a default partition.
DECLARE
    partman       text;
    partman_major int;
    parent        text := (SELECT n.nspname || '.' || c.relname
                           FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
                           WHERE c.oid = {{table_literal}}::regclass);
    former_outbox text;
    template      text;
    day           date;
BEGIN
    -- pg_partman passes times and intervals around as text.
    PERFORM set_config('DateStyle', 'ISO, MDY', true), set_config('IntervalStyle', 'postgres', true),
            set_config('standard_conforming_strings', 'on', true);
    IF NOT EXISTS (SELECT FROM pg_extension WHERE extname = 'pg_partman') THEN
        CREATE SCHEMA IF NOT EXISTS partman;
        CREATE EXTENSION pg_partman SCHEMA partman;
    END IF;
    SELECT extnamespace::regnamespace, split_part(extversion, '.', 1) INTO partman, partman_major
    FROM pg_extension WHERE extname = 'pg_partman';

    -- pg_partman may still have settings under this name. They go with the outbox that had the name, if that
    -- was only renamed. The template table is used again, as pg_partman would, whoever owns it.
    former_outbox := (SELECT nspname || '.' || relname
                      FROM walpost.retention JOIN pg_class c ON c.oid = outbox JOIN pg_namespace n ON n.oid = relnamespace
                      WHERE partman_name = parent LIMIT 1);
    EXECUTE format('UPDATE %s.part_config SET parent_table = $2 WHERE parent_table = $1
                    AND $2 IS NOT NULL AND NOT EXISTS (SELECT FROM %1$s.part_config WHERE parent_table = $2)', partman)
    USING parent, former_outbox;
    EXECUTE format('DELETE FROM %s.part_config WHERE parent_table = $1', partman) USING parent;
    template := (SELECT nspname || '.' || relname FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
                 WHERE n.oid = partman::regnamespace AND relname = ('template_' || replace(parent, '.', '_'))::name);

    -- pg_partman ends a partition at the time of day at which it begins, which is wrong for a day whose
    -- midnight the clocks skip. So it begins with one partition, for a day that has a midnight. It then
    -- makes each of the others with that day's own length.
    day := (SELECT min(current_date + n) FROM generate_series(1, 2) n WHERE (current_date + n)::timestamptz::time = '00:00');
    EXECUTE format(
        'SELECT %s.create_parent(%L, ''created_at'', %s,
                                 p_premake => 1, p_start_partition => %L, p_template_table => %L, p_jobmon => false)',
        partman, parent,
        CASE WHEN partman_major >= 5 THEN '''1 day''' ELSE '''native'', ''daily''' END,
        day, template);
    FOR day IN SELECT current_date + n FROM generate_series(0, 7) n LOOP
        EXECUTE format('UPDATE %s.part_config SET partition_interval = $2 WHERE parent_table = $1', partman)
        USING parent, extract(epoch FROM (day + 1)::timestamptz - day::timestamptz)::int || ' seconds';
        EXECUTE format('SELECT %s.create_partition_time($1, ARRAY[$2]%s)',
                       partman, CASE WHEN partman_major < 5 THEN ', p_analyze => false' END)
        USING parent, day::timestamptz;
    END LOOP;
    -- Only walpost.maintain() knows when a partition may go, so pg_partman's own maintenance is off.
    EXECUTE format(
        'UPDATE %s.part_config
         SET partition_interval = ''1 day'', premake = 7, automatic_maintenance = ''off'', infinite_time_partitions = true
         WHERE parent_table = %L',
        partman, parent);
    INSERT INTO walpost.retention (outbox, detach_after, partman_name) VALUES ({{table_literal}}::regclass, '3 days', parent);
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
