BEGIN TRANSACTION;
CREATE TABLE runs (key, task, run, started, ends, code, lines,
                                     PRIMARY KEY (key, task, run));
INSERT INTO "runs" VALUES('job2-1-c5dd2398','worker-0',0,1.7982183594376964569e+09,2.11357835943769645681e+09,0,'[[1798218359.4376965, "up"]]');
CREATE TABLE stops (key PRIMARY KEY, at);
INSERT INTO "stops" VALUES('job1-1-b7c14584',1.79821835932173848147e+09);
COMMIT;
