-- A SQLite database of schema version 1. Every later release must open it, so never change this file.
BEGIN TRANSACTION;
CREATE TABLE herder_conversation_items (
        tenant TEXT NOT NULL,
        conversation_id TEXT NOT NULL,
        place BIGINT NOT NULL,
        id TEXT NOT NULL,
        context TEXT NOT NULL,
        item BLOB NOT NULL,
        PRIMARY KEY (tenant, conversation_id, place),
        UNIQUE (id, tenant, conversation_id),
        FOREIGN KEY (tenant, conversation_id) REFERENCES herder_conversations (tenant, id) ON DELETE CASCADE
    );
INSERT INTO "herder_conversation_items" VALUES('acme','conv_1',0,'a','{"user": "ann"}',X'9192C40161C4107B2274657874223A20226F662061227D');
INSERT INTO "herder_conversation_items" VALUES('acme','conv_1',1,'b','{"user": "ann"}',X'9192C40162C4107B2274657874223A20226F662062227D');
CREATE TABLE herder_conversations (
        tenant TEXT NOT NULL,
        id TEXT NOT NULL,
        written_at DOUBLE PRECISION NOT NULL,
        appended BIGINT NOT NULL DEFAULT 0,
        context TEXT NOT NULL,
        body BLOB NOT NULL,
        PRIMARY KEY (tenant, id)
    );
INSERT INTO "herder_conversations" VALUES('acme','conv_1',1700000000.0,2,'{"user": "ann"}',X'7B7D');
CREATE TABLE herder_response_items (
        tenant TEXT NOT NULL,
        response_id TEXT NOT NULL,
        id TEXT NOT NULL,
        PRIMARY KEY (tenant, response_id, id),
        FOREIGN KEY (tenant, response_id) REFERENCES herder_responses (tenant, id) ON DELETE CASCADE
    ) WITHOUT ROWID;
INSERT INTO "herder_response_items" VALUES('acme','resp_1','msg%3A1%20%C3%A9');
INSERT INTO "herder_response_items" VALUES('acme','resp_1','resp_1-out');
INSERT INTO "herder_response_items" VALUES('acme','resp_2','resp_2-in');
INSERT INTO "herder_response_items" VALUES('acme','resp_2','resp_2-out');
CREATE TABLE herder_responses (
        tenant TEXT NOT NULL,
        id TEXT NOT NULL,
        parent_id TEXT,
        children INTEGER NOT NULL DEFAULT 0,
        created_at DOUBLE PRECISION NOT NULL,
        owner TEXT NOT NULL,
        lease_until DOUBLE PRECISION,
        context TEXT NOT NULL,
        input BLOB NOT NULL,
        output BLOB,
        body BLOB NOT NULL,
        events BLOB,
        PRIMARY KEY (tenant, id)
    );
INSERT INTO "herder_responses" VALUES('acme','resp_1',NULL,1,1700000000.0,'3a07c7d61b3d0dbd',NULL,'{"user": "ann"}',X'9192C4086D73673A3120C3A9C41B7B2274657874223A20226F66206D73673A31205C7530306539227D',X'9192C40A726573705F312D6F7574C4197B2274657874223A20226F6620726573705F312D6F7574227D',X'22646F6E6522',X'92C4036F6E65C40374776F');
INSERT INTO "herder_responses" VALUES('acme','resp_2','resp_1',0,1700000000.0,'3a07c7d61b3d0dbd',NULL,'{}',X'9192C409726573705F322D696EC4187B2274657874223A20226F6620726573705F322D696E227D',X'9192C40A726573705F322D6F7574C4197B2274657874223A20226F6620726573705F322D6F7574227D',X'22646F6E6522',X'90');
INSERT INTO "herder_responses" VALUES('acme','resp_cut',NULL,0,1700000000.0,'3a07c7d61b3d0dbd',1700000030.0,'{"user": "ann"}',X'90',NULL,X'7B7D',NULL);
CREATE TABLE herder_schema (version INTEGER NOT NULL);
INSERT INTO "herder_schema" VALUES(1);
CREATE INDEX herder_responses_leaves ON herder_responses (created_at) WHERE children = 0;
CREATE INDEX herder_response_items_by_id ON herder_response_items (id, tenant);
CREATE INDEX herder_conversations_by_age ON herder_conversations (written_at);
COMMIT;
