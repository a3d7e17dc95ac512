-- Keeping pg_partman in step with the outbox. pg_partman knows a table only by its name.

-- The name by which pg_partman looks a table up. It is NULL if the table's name or its schema's has a dot,
-- which pg_partman cannot tell from the dot between them.
CREATE OR REPLACE FUNCTION walpost.name_for_partman(parent regclass)
RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $function$
    SELECT nspname || '.' || relname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE c.oid = parent AND strpos(nspname || relname, '.') = 0
$function$;

-- Gives the outbox's row in part_config the present names of the table and of its partition key, or writes
-- a new row if that one is lost. A row under the former name stays if a partitioned table now has that name.
CREATE OR REPLACE FUNCTION walpost.follow_in_partman(rule walpost.retention, partman text)
RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $function$
DECLARE
    parent       text := walpost.name_for_partman(rule.outbox);
    is_version_4 boolean := (SELECT extversion LIKE '4.%' FROM pg_extension WHERE extname = 'pg_partman');
BEGIN
    IF parent IS NULL THEN
        RETURN;
    END IF;
    IF rule.partman_name IS DISTINCT FROM parent THEN
        IF NOT EXISTS (SELECT FROM pg_partitioned_table WHERE walpost.name_for_partman(partrelid) = rule.partman_name) THEN
            EXECUTE format('UPDATE %s.part_config SET parent_table = $1 WHERE parent_table = $2
                            AND NOT EXISTS (SELECT FROM %1$s.part_config WHERE parent_table = $1)', partman)
            USING parent, rule.partman_name;
        END IF;
        UPDATE walpost.retention SET partman_name = parent WHERE outbox = rule.outbox;
    END IF;
    EXECUTE format(
        'INSERT INTO %s.part_config (parent_table, control, partition_type, datetime_string, partition_interval, premake,
                                     automatic_maintenance, infinite_time_partitions, jobmon)
         SELECT $1, $2, $3, $4, ''1 day'', 7, ''off'', true, false
         WHERE NOT EXISTS (SELECT FROM %1$s.part_config WHERE parent_table = $1)', partman)
    USING parent, walpost.partition_key(rule.outbox),
          CASE WHEN is_version_4 THEN 'native' ELSE 'range' END, CASE WHEN is_version_4 THEN 'YYYY_MM_DD' ELSE 'YYYYMMDD' END;
    EXECUTE format('UPDATE %s.part_config SET control = $2 WHERE parent_table = $1 AND control <> $2', partman)
    USING parent, walpost.partition_key(rule.outbox);
    -- pg_partman makes no partition while it is told of a template table that is gone.
    EXECUTE format(
        'UPDATE %s.part_config SET template_table = NULL WHERE parent_table = $1 AND template_table IS NOT NULL
         AND NOT EXISTS (SELECT FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
                         WHERE relname = split_part(template_table, ''.'', 2)::name AND nspname = split_part(template_table, ''.'', 1)::name)',
        partman)
    USING parent;
END
$function$;

-- The outbox's settings in part_config. `template_of` is the outbox's name there, if it has a template table.
CREATE OR REPLACE FUNCTION walpost.partman_settings(
    parent regclass, partman text, OUT days_ahead int, OUT date_format text, OUT template_of text)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $function$
BEGIN
    EXECUTE format(
        'SELECT coalesce(min(premake), 7), coalesce(min(datetime_string), ''YYYYMMDD''),
                min(parent_table) FILTER (WHERE template_table IS NOT NULL)
         FROM %s.part_config WHERE parent_table = $1', partman)
    INTO days_ahead, date_format, template_of USING walpost.name_for_partman(parent);
END
$function$;

-- Makes the partition for what is uncovered of a day, and returns it.
--
-- pg_partman ends a partition at the time of day at which it begins, and makes none if its name is taken.
-- So walpost makes the partition itself in those cases, such as a day whose midnight the clocks skip.
--
-- pg_partman puts pg_temp in front of its caller's search path. This function therefore leaves pg_catalog
-- out of its path, which makes Postgres search pg_catalog first.
CREATE OR REPLACE FUNCTION walpost.make_partition(parent regclass, day timestamptz, partman text)
RETURNS regclass
LANGUAGE plpgsql SET search_path = pg_temp AS $function$
DECLARE
    uncovered tstzrange := walpost.uncovered_part(parent, day);
    made      regclass;
BEGIN
    IF uncovered = tstzrange(day, day + interval '1 day') AND walpost.name_for_partman(parent) IS NOT NULL THEN
        EXECUTE format(
            'SELECT %s.create_partition_time(%L, ARRAY[%L::timestamptz]%s)', partman, walpost.name_for_partman(parent), day,
            (SELECT ', p_analyze => false' FROM pg_extension WHERE extname = 'pg_partman' AND extversion LIKE '4.%'));
    END IF;
    made := (SELECT child FROM walpost.ranges(parent) WHERE span @> lower(uncovered));
    IF made IS NULL THEN
        made := (walpost.table_for(parent, day, partman)).target;
        EXECUTE (SELECT format('SELECT %s.inherit_template_properties(%L, %L, %L) WHERE %2$L IS NOT NULL',
                               partman, template_of, nspname, relname)
                 FROM walpost.partman_settings(parent, partman), pg_class c JOIN pg_namespace n ON n.oid = relnamespace
                 WHERE c.oid = made);
        PERFORM walpost.attach_day(parent, made, day);
    END IF;
    PERFORM walpost.share_owner(parent, made);
    RETURN made;
END
$function$;
