-- Writes the rows that the schema must have.
IF (SELECT array_agg(version) FROM walpost.schema_version) IS DISTINCT FROM ARRAY[{{schema_version}}] THEN
    DELETE FROM walpost.schema_version WHERE stored_version IS NOT NULL;
    INSERT INTO walpost.schema_version VALUES ({{schema_version}});
END IF;

-- Without its progress, nothing shows whether a pipeline's slot has moved. So the new row comes with a gap.
IF EXISTS (SELECT FROM walpost.pipelines WHERE id NOT IN (SELECT pipeline FROM walpost.progress)) THEN
    WITH added AS (
        INSERT INTO walpost.progress (pipeline) SELECT id FROM walpost.pipelines ON CONFLICT DO NOTHING RETURNING pipeline
    )
    UPDATE walpost.pipelines SET gap = coalesce(gap, 'its progress was lost from the walpost schema') WHERE id IN (TABLE added);
END IF;

-- An outbox that `init` has partitioned needs its row, or it would get no new partitions. It is recognised
-- by its columns, and by a default partition that alone has the full replica identity.
IF old_version >= 3 AND (stored_version IS NULL OR 'retention' = ANY (lost_tables)) THEN
    INSERT INTO walpost.retention (outbox, detach_after)
    SELECT partrelid, '3 days' FROM pg_partitioned_table
    WHERE EXISTS (SELECT FROM pg_extension WHERE extname = 'pg_partman')
      AND pg_get_partkeydef(partrelid) = 'RANGE (created_at)'
      AND ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = partrelid) @> '{event_id, topic, aggregate_version}'
      AND ARRAY(SELECT oid FROM pg_class WHERE relreplident = 'f' AND oid IN (
              SELECT partrelid UNION SELECT inhrelid FROM pg_inherits WHERE inhparent = partrelid)) = ARRAY[partdefid]
    ON CONFLICT DO NOTHING;
END IF;
