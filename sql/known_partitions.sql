-- Each row of walpost.partitions, with the name that its table has now. `present_name` is NULL if the
-- table counts as gone, because it was dropped, renamed, or moved to another schema by itself.
--
-- A table whose schema was renamed is not gone. It is recognised by an attached partition that was noted
-- in the same old schema, and is in the same new one.
SELECT p.*, (
    SELECT format('%I.%I', nspname, relname) FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE c.oid = p.relation AND relname = noted[2] AND (nspname = noted[1] OR EXISTS (
        SELECT FROM walpost.partitions sibling JOIN pg_class s ON s.oid = sibling.relation
        WHERE sibling.outbox = p.outbox AND sibling.state = 'attached' AND s.relispartition
          AND s.relnamespace = n.oid AND (parse_ident(sibling.name))[1] = noted[1]))
) AS present_name
FROM walpost.partitions p, parse_ident(p.name) noted
