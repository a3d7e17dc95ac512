-- A row of walpost.progress with no pipeline is left from a pipeline record that was lost. That record may
-- have been this slot's, and nothing shows any more what it had delivered. So the row becomes a gap,
-- unless `init --fresh` has said that the past does not matter.
IF EXISTS (SELECT FROM walpost.progress WHERE pipeline NOT IN (SELECT id FROM walpost.pipelines)) THEN
    DELETE FROM walpost.progress
    WHERE pipeline = (SELECT pipeline FROM walpost.progress EXCEPT SELECT id FROM walpost.pipelines LIMIT 1);
    UPDATE walpost.pipelines SET gap = 'an earlier pipeline record was lost from the walpost schema', horizon = NULL
    WHERE slot = {{slot}} AND NOT is_fresh;
END IF;
