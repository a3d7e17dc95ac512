-- Changes what version 3 had. The functions and triggers that version 4 added come from their definitions.

-- schema/pipeline.sql says what these columns hold.
ALTER TABLE walpost.pipelines ADD settings json;
