-- What state the walpost schema is in, from the rows of parts.sql under the name `parts`.
SELECT coalesce(bool_or(object IS NOT NULL) FILTER (WHERE kind = 'table' OR name = 'note_progress'), false) AS is_present,
       -- A dump without data has no row in schema_version. From version 4 on, the column's default then
       -- tells the version. Failing that, the tables do.
       coalesce(
           (SELECT substring(pg_get_expr(adbin, 0) FROM '^\d{1,9}$')::int FROM parts JOIN pg_attrdef ON adrelid = object
            WHERE (kind, name) = ('table', 'schema_version')),
           (SELECT CASE WHEN EXISTS (SELECT FROM pg_attribute WHERE attrelid = object AND attname = 'settings') THEN 4
                        WHEN EXISTS (SELECT FROM pg_attribute WHERE attrelid = object AND attname = 'gap') THEN 3
                        WHEN EXISTS (SELECT FROM parts WHERE name = 'parking' AND object IS NOT NULL) THEN 2
                        ELSE 1 END
            FROM parts WHERE (kind, name) = ('table', 'pipelines') AND object IS NOT NULL),
           3) AS apparent_version,
       coalesce(jsonb_agg(jsonb_build_object('kind', kind, 'name', name, 'since', since, 'repair', repair))
                FILTER (WHERE object IS NULL), '[]') AS missing,
       -- A restore without privileges closes the tables and opens every function. Nobody does both on
       -- purpose, so privileges that a user has changed are not taken for this. A user may have closed
       -- decide and next_version again since. trust.sql says how a default grant is recognised.
       bool_or(object IS NOT NULL)
       AND bool_and(has_table_privilege('public', object, 'SELECT')) FILTER (WHERE kind = 'table' AND is_public) IS NOT TRUE
       AND bool_and(acl[1]::text LIKE '=%') FILTER (
           WHERE kind = 'function' AND NOT is_public AND name NOT IN ('decide', 'next_version')) IS NOT FALSE AS has_lost_grants,
       (array_agg(owner::regrole::text ORDER BY kind DESC, since, name) FILTER (WHERE owner IS NOT NULL))[1] AS owner_name,
       array_agg(name) FILTER (WHERE is_public) AS public_names,
       array_agg(name) FILTER (WHERE kind = 'function') AS function_names
FROM parts
