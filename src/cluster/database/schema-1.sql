-- Version 1 of the schema. docs/cluster.md describes it.

create table saltern_cluster (
    version integer not null,
    -- The SHA-256 of the master's public key.
    master bytea not null,
    -- The number at which this history began. When it changes, every node reads all records again.
    epoch bigint not null,
    -- The last record's number. Writers lock this row, so records commit in the order of their numbers.
    seq bigint not null,
    -- The number of the last record that replaced the publish key, or took an accepted key away.
    guard bigint not null,
    -- There is one row, and logical replication needs a key.
    one boolean primary key default true check (one)
);

create table saltern_records (
    seq bigint primary key,
    kind text not null,
    -- A record replaces the one of the same kind, key and part. Those without a key are only added.
    key bytea,
    part bytea not null,
    -- msgpack, which may be sealed. Null once the record is removed.
    body bytea,
    -- The same as JSON, for the views.
    report text,
    node bigint not null,
    written timestamptz not null default clock_timestamp()
);
create unique index saltern_records_by_name on saltern_records (kind, key, part) where key is not null;
create index saltern_records_by_jid on saltern_records (encode(key, 'escape')) where kind in ('job', 'return');
create index saltern_secrets on saltern_records (seq) where kind = 'secrets';

-- Each connection moves the numbers on to the time, in microseconds. So a node that has seen a number inside a gap knows that
-- the database has lost records, whatever has been written since.
create table saltern_gaps (
    low bigint primary key,
    high bigint not null
);

create table saltern_nodes (
    node bigint primary key,
    -- Host and port, which need not be unique.
    name text not null,
    -- The server's process for its connection.
    backend integer not null,
    is_leader boolean not null,
    -- msgpack: the version, and the commits that it serves.
    facts bytea not null,
    seen timestamptz not null
);

create table saltern_claims (
    subject bytea primary key,
    nodes bigint[] not null,
    made timestamptz not null
);

-- Adds nothing, and gives false, unless the guard is as known, `subject` has no record of an `absent` kind, and it has one
-- of the kind `present`. Null asks for nothing.
create function saltern_append(
    origin bigint, known_guard bigint, subject bytea, absent text[], present text,
    kinds text[], keys bytea[], parts bytea[], bodies bytea[], reports text[], replaces boolean[]
) returns boolean language plpgsql as $$
declare
    head saltern_cluster;
begin
    select * into head from saltern_cluster for update;
    if head.guard <> known_guard then
        return false;
    end if;
    if subject is not null and (
        exists (select from saltern_records where kind = any (absent) and key = subject and body is not null)
        or present is not null
            and not exists (select from saltern_records where kind = present and key = subject and body is not null)
    ) then
        return false;
    end if;

    if kinds && array['secrets', 'minions'] then
        head.guard := greatest(head.guard, (
            select head.seq + max(place)
            from unnest(kinds, keys, replaces) with ordinality as new (kind, key, replacing, place)
            where new.kind = 'secrets' or new.kind = 'minions' and replacing and exists (
                select from saltern_records as old where old.kind = 'minions' and old.key = new.key and old.body is not null
            )
        ));
    end if;
    if true = any (replaces) then
        insert into saltern_records (seq, kind, key, part, body, report, node)
        select distinct on (kind, key, part) head.seq + place, kind, key, part, body, report, origin
        from unnest(kinds, keys, parts, bodies, reports, replaces)
            with ordinality as new (kind, key, part, body, report, replacing, place)
        where replacing
        order by kind, key, part, place desc
        on conflict (kind, key, part) where key is not null do update
        set seq = excluded.seq, body = excluded.body, report = excluded.report, node = origin, written = clock_timestamp();
    end if;
    insert into saltern_records (seq, kind, key, part, body, report, node)
    select head.seq + place, kind, key, part, body, report, origin
    from unnest(kinds, keys, parts, bodies, reports, replaces)
        with ordinality as new (kind, key, part, body, report, replacing, place)
    where not replacing
    on conflict do nothing;

    update saltern_cluster set seq = head.seq + cardinality(kinds), guard = head.guard;
    perform pg_notify('saltern', origin::text);
    return true;
end $$;

create function saltern_leave_gap() returns void language plpgsql as $$
declare
    reached bigint;
    present bigint := extract(epoch from now()) * 1e6;
begin
    select seq into reached from saltern_cluster for update;
    if present > reached then
        insert into saltern_gaps values (reached, present);
        update saltern_cluster set seq = present;
    end if;
end $$;

-- False if another node has lately made the same claim, and this one has not yet been told so.
create function saltern_claim(origin bigint, claimed bytea, lasting interval) returns boolean language sql as $$
    insert into saltern_claims as old values (claimed, array[origin], now())
    on conflict (subject) do update set
        nodes = case when origin = any (old.nodes) or old.made < now() - lasting then array[origin] else old.nodes || origin end,
        made = case when origin = any (old.nodes) or old.made < now() - lasting then now() else old.made end
    returning cardinality(nodes) = 1
$$;

create view saltern_jids as
select encode(key, 'escape')::varchar as jid, report::jsonb as load from saltern_records where kind = 'job';

create view saltern_returns as
select
    (report::jsonb ->> 'fun')::varchar as fun,
    encode(key, 'escape')::varchar as jid,
    report::jsonb -> 'return' as return,
    convert_from(part, 'UTF8')::varchar(255) as id,
    coalesce(report::jsonb ->> 'success', 'false')::varchar(10) as success,
    report::jsonb as full_ret,
    written as alter_time
from saltern_records where kind = 'return';

-- The names that Salt's pgjsonb returner uses, unless its tables are there.
do $$ begin
    if to_regclass('jids') is null and to_regclass('salt_returns') is null then
        create view jids as select * from saltern_jids;
        create view salt_returns as select * from saltern_returns;
    end if;
end $$;
