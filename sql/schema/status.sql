-- Version 3: figures for `walpost status`, which any role may have.

-- The 100 oldest blocked keys, each with the totals of all. Names are for a trusted role alone.
CREATE FUNCTION walpost.parked_figures(slot_name text)
RETURNS TABLE (keys bigint, all_events bigint, longest bigint, events bigint, seconds bigint,
               topic bytea, key bytea, is_whole_topic boolean, cause text)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $function$
    SELECT keys, all_events, longest, events, greatest(extract(epoch FROM now() - since), 0)::bigint,
           substr(topic, 1, 257), substr(key, 1, 257), unit = sha256('t' || topic), cause
    FROM (SELECT pipeline, coalesce(min(position) FILTER (WHERE is_stuck), min(position)) AS head,
                 count(*) AS events, min(parked_at) AS since,
                 count(*) OVER () AS keys, (sum(count(*)) OVER ())::bigint AS all_events, max(count(*)) OVER () AS longest
          FROM walpost.parked JOIN walpost.parking USING (pipeline) WHERE slot = slot_name
          GROUP BY pipeline, unit ORDER BY since, head LIMIT 100) units
    LEFT JOIN walpost.parked p ON (p.pipeline, position) = (units.pipeline, head) AND walpost.is_trusted()
    ORDER BY since, head
$function$;

-- No row for an outbox that init did not partition. Past 100,000 the default partition's rows are estimated.
CREATE FUNCTION walpost.partition_figures(parent regclass)
RETURNS TABLE (ahead bigint, default_rows bigint, detached bigint, detached_bytes bigint)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = '1s' SET DateStyle = 'ISO' AS $function$
DECLARE
    fallback regclass := (SELECT nullif(partdefid, 0) FROM pg_partitioned_table WHERE partrelid = parent);
    counted  bigint := 0;
BEGIN
    IF NOT EXISTS (SELECT FROM walpost.retention WHERE outbox = parent) THEN
        RETURN;
    END IF;
    IF fallback IS NOT NULL THEN
        EXECUTE format('SELECT count(*) FROM (SELECT FROM %s LIMIT 100000) some_rows', fallback) INTO counted;
    END IF;
    RETURN QUERY
        SELECT (SELECT count(*) FROM walpost.ranges(parent) WHERE span && tstzrange(now(), now() + '30 days') AND lower(span) > now()),
               CASE counted WHEN 100000 THEN greatest(counted, pg_stat_get_live_tuples(fallback)) ELSE counted END,
               count(*), coalesce(sum(pg_total_relation_size(relation)), 0)::bigint
        FROM walpost.partitions JOIN pg_class ON oid = relation AND relation::text = name
        WHERE outbox = parent AND NOT relispartition;
END
$function$;

GRANT EXECUTE ON FUNCTION walpost.parked_figures, walpost.partition_figures TO PUBLIC;
