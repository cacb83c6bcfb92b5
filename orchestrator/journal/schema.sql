-- The journal: `streams` and `commits` are the only truth.

CREATE TABLE streams (
    key INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE
);

CREATE TABLE commits (
    position INTEGER PRIMARY KEY,
    stream INTEGER NOT NULL,
    last_seq INTEGER NOT NULL,
    commit_id TEXT NOT NULL,
    format INTEGER NOT NULL,
    body BLOB NOT NULL
);
CREATE UNIQUE INDEX commits_by_stream ON commits (stream, last_seq);

-- Everything below can be rebuilt from the commits.

CREATE TABLE snapshots (
    stream INTEGER PRIMARY KEY,
    seq INTEGER NOT NULL,
    commit_id TEXT NOT NULL,
    format INTEGER NOT NULL,
    state BLOB NOT NULL
);

-- The streams that have work in flight or a timer. One that waits only for people has no row.
CREATE TABLE attention (
    stream INTEGER PRIMARY KEY,
    busy INTEGER NOT NULL,
    due_ms INTEGER
);
CREATE INDEX attention_by_due ON attention (due_ms) WHERE due_ms IS NOT NULL;

CREATE TABLE definitions (
    id TEXT NOT NULL,
    version INTEGER NOT NULL,
    digest TEXT NOT NULL,
    display_name TEXT NOT NULL,
    created_ms INTEGER NOT NULL,
    position INTEGER NOT NULL,
    PRIMARY KEY (id, version)
) WITHOUT ROWID;
CREATE INDEX definitions_by_digest ON definitions (digest);

CREATE TABLE flows (
    stream INTEGER PRIMARY KEY,
    id TEXT NOT NULL,
    definition_id TEXT NOT NULL,
    version INTEGER NOT NULL,
    created_ms INTEGER NOT NULL,
    status TEXT NOT NULL DEFAULT 'running',
    phase_id TEXT NOT NULL DEFAULT ''
);
CREATE INDEX flows_by_age ON flows (created_ms, id);
CREATE INDEX flows_by_status ON flows (status, created_ms, id);
CREATE INDEX flows_by_definition ON flows (definition_id, created_ms, id);

CREATE TABLE requests (
    id TEXT PRIMARY KEY,
    stream INTEGER NOT NULL,
    status TEXT NOT NULL,
    created_ms INTEGER NOT NULL,
    position INTEGER NOT NULL,
    service TEXT
) WITHOUT ROWID;
CREATE INDEX requests_by_status ON requests (status, created_ms, id);
CREATE INDEX requests_by_stream ON requests (stream);
