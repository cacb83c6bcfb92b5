-- A neighbourhood tool library: members borrow tools and join workshops.

CREATE TABLE member (
    id        INTEGER PRIMARY KEY,
    name      TEXT NOT NULL,
    email     TEXT NOT NULL UNIQUE CHECK (email LIKE '%_@_%'),
    joined_on TEXT NOT NULL DEFAULT CURRENT_DATE
);

CREATE TABLE category (
    id        INTEGER PRIMARY KEY,
    name      TEXT NOT NULL UNIQUE,
    parent_id INTEGER REFERENCES category (id)
);

CREATE TABLE tool (
    id            INTEGER PRIMARY KEY,
    category_id   INTEGER NOT NULL REFERENCES category (id),
    name          TEXT NOT NULL,
    condition     TEXT NOT NULL DEFAULT 'good' CHECK (condition IN ('good', 'worn', 'broken')),
    deposit_cents INTEGER NOT NULL DEFAULT 0 CHECK (deposit_cents >= 0),
    photo         BLOB
);

CREATE TABLE loan (
    id        INTEGER PRIMARY KEY,
    member_id INTEGER NOT NULL REFERENCES member (id),
    lent_on   TEXT NOT NULL DEFAULT CURRENT_DATE,
    days      INTEGER NOT NULL CHECK (days BETWEEN 1 AND 28),
    due_on    TEXT GENERATED ALWAYS AS (date(lent_on, '+' || days || ' days'))
);

CREATE TABLE loan_item (
    loan_id     INTEGER NOT NULL REFERENCES loan (id) ON DELETE CASCADE,
    tool_id     INTEGER NOT NULL REFERENCES tool (id),
    returned_on TEXT,
    PRIMARY KEY (loan_id, tool_id)
);

CREATE TABLE fine (
    id           INTEGER PRIMARY KEY,
    loan_id      INTEGER NOT NULL REFERENCES loan (id) ON DELETE CASCADE,
    amount_cents INTEGER NOT NULL CHECK (amount_cents > 0),
    reason       TEXT
);

CREATE TABLE workshop (
    id      INTEGER PRIMARY KEY,
    title   TEXT NOT NULL,
    held_on TEXT NOT NULL,
    host_id INTEGER NOT NULL REFERENCES member (id)
);

CREATE TABLE workshop_seat (
    workshop_id INTEGER NOT NULL REFERENCES workshop (id) ON DELETE CASCADE,
    member_id   INTEGER NOT NULL REFERENCES member (id),
    PRIMARY KEY (workshop_id, member_id)
);

CREATE TRIGGER broken_tools_stay_in BEFORE INSERT ON loan_item
WHEN (SELECT condition FROM tool WHERE id = NEW.tool_id) = 'broken'
BEGIN
    SELECT RAISE(ABORT, 'a broken tool cannot be lent');
END;

CREATE VIEW overdue AS
SELECT loan.member_id, loan_item.tool_id, loan.due_on
FROM loan JOIN loan_item ON loan_item.loan_id = loan.id
WHERE loan_item.returned_on IS NULL AND loan.due_on < CURRENT_DATE;
