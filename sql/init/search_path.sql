-- The default search path begins with the schema that has the role's name. The outbox does not belong in
-- the walpost schema, so that schema goes last for the rest of this transaction.
IF current_user = 'walpost' OR 'walpost' = ANY (current_schemas(false)) THEN
    PERFORM set_config('search_path', concat_ws(', ', string_agg(quote_ident(name), ', '), 'walpost'), true)
    FROM unnest(current_schemas(false)) name WHERE name <> 'walpost';
END IF;
