-- Stores --detach-after and --drop-after. If a flag was not given, its column keeps its value.
IF EXISTS (SELECT FROM walpost.retention WHERE outbox = {{table_literal}}::regclass AND detach_after IS NOT NULL
           AND (detach_after, drop_after) IS DISTINCT FROM ({{detach_after}}, {{drop_after}})) THEN
    UPDATE walpost.retention SET detach_after = {{detach_after}}, drop_after = {{drop_after}}
    WHERE outbox = {{table_literal}}::regclass;
END IF;

{{>outbox/delete_after.sql}}
