-- Adds the constraints and indexes that a table lacks. A restore makes them last, so one that was cut short
-- has none.
FOR command IN
    SELECT repair FROM jsonb_to_recordset(before.missing) m(repair text, since int)
    WHERE repair IS NOT NULL AND since <= old_version
LOOP
    DECLARE
        detail text;
    BEGIN
        EXECUTE command;
    EXCEPTION WHEN integrity_constraint_violation THEN
        GET STACKED DIAGNOSTICS detail = PG_EXCEPTION_DETAIL;
        RAISE 'the walpost schema cannot be mended, because stored rows prevent this: %', command
        USING ERRCODE = 'WP002', DETAIL = concat_ws(' ', detail, 'Its data may have been restored twice. Nothing was changed.');
    END;
END LOOP;
