-- Version 1 of the history of state runs. Times are microseconds since 1970. `encoding.rs` has the form of the blobs.

create table minions (
    id integer primary key,
    name text not null unique,
    -- A run has come out of order, so its rows in `failing` must be made anew.
    is_unsettled integer not null default 0
);

-- Function, ID and SLS, with zero bytes between them.
create table states (id integer primary key autoincrement, name blob not null unique);

-- What many runs have in common: a list of states (a layout), a comment, or a list of commits.
create table parts (
    id integer primary key,
    digest blob not null unique,
    is_layout integer not null,
    -- The time of its first run, and to within a day that of its last.
    first integer not null,
    used integer not null,
    content blob not null
);

create table runs (
    id integer primary key,
    minion integer not null,
    jid text not null,
    time integer not null,
    is_test integer not null,
    is_highstate integer not null,
    -- 0 if nothing changed, 1 if something did or would, 2 if something failed.
    verdict integer not null,
    commits integer not null,
    layout integer not null,
    notable blob not null,
    durations blob not null
);
create index runs_by_minion on runs (minion, is_test, time, jid);
create index runs_by_time on runs (time, is_test, verdict, minion);

-- Each state that failed when it last ran, with the run in which that began and the commits of the last like run before.
create table failing (
    minion integer,
    state integer,
    time integer not null,
    commits integer not null,
    commits_before integer,
    primary key (minion, state)
) without rowid;

create table horizon (
    -- Runs before this time were removed to make room.
    time integer not null,
    -- Runs before this time may have left the job cache before they could be read from it.
    whole_since integer not null
);
insert into horizon values (0, 0);
