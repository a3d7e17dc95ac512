IF (SELECT version FROM walpost.schema_version) = 1 THEN
    {{>schema_2}}

    {{>schema_2_leader}}
END IF;

IF (SELECT version FROM walpost.schema_version) = 2 THEN
    {{>schema_3}}

    {{>schema_3_retention}}

    {{>schema_3_default}}

    {{>schema_3_maintain}}

    {{>schema_3_status}}
END IF;

IF (SELECT version FROM walpost.schema_version) = 3 THEN
    {{>schema_4}}
END IF;
