-- A quota file in format version 1. Every later release must open it.
CREATE TABLE origin(id);
INSERT INTO origin VALUES('5f1d0c9a7be34486a2c07e19');
CREATE TABLE tokens (
  period TEXT, key TEXT, own INTEGER DEFAULT 0, sent INTEGER DEFAULT 0, others INTEGER DEFAULT 0,
  PRIMARY KEY (period, key)
) WITHOUT ROWID;
INSERT INTO tokens VALUES('2027-03','trial',900,880,40);
INSERT INTO tokens VALUES('2027-03-30','trial',860,860,35);
INSERT INTO tokens VALUES('2027-03-31','trial',40,20,5);
PRAGMA user_version = 1;
