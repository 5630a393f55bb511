-- From version 1 of the schema to version 2, which has streams and keeps long bodies in pieces.

-- The new name also stops the nodes that still run on version 1 at their next statement. They would take a record that is
-- in pieces for an empty one.
alter table saltern_cluster rename guard to key_epoch;
-- The highest number of a removed record whose row has expired. A node that has not come this far has missed a removal.
alter table saltern_cluster add forgotten bigint not null default 0;

-- A record whose body is in `saltern_pieces` has the id of that content, its length, and an empty `body`.
alter table saltern_records add content bigint, add bytes integer;

-- A long body and its report, each cut into pieces that count from 0. They are written before their record, without the
-- lock on `saltern_cluster`, so a job never waits for them.
create table saltern_pieces (
    content bigint,
    place integer,
    body bytea not null,
    report text,
    primary key (content, place)
);

-- Contents that no record has, yet or any more, and when their pieces may be deleted.
create table saltern_loose (
    content bigint primary key,
    due timestamptz not null
);

-- The default method takes longer than all the rest of storing a return.
do $$ begin
    alter table saltern_pieces alter body set compression lz4, alter report set compression lz4;
    alter table saltern_records alter body set compression lz4, alter report set compression lz4;
exception when feature_not_supported then
    null;
end $$;

create function saltern_loosen() returns trigger language plpgsql as $$
begin
    insert into saltern_loose values (old.content, now()) on conflict do nothing;
    return null;
end $$;

create trigger saltern_loosen after delete or update of content on saltern_records
for each row when (old.content is not null) execute function saltern_loosen();

-- 0 is control, 1 the minions' data, and 2 history.
create function saltern_stream(kind text) returns integer language sql immutable as $$
    select case
        when kind in ('data', 'mine', 'pillar_errors') then 1
        when kind in ('job', 'return', 'unsent', 'event') then 2
        else 0
    end
$$;

create index saltern_records_by_stream on saltern_records (saltern_stream(kind), seq);

drop function saltern_append;

-- Gives the number of the last record. Adds nothing, and gives null, unless the key epoch is as known, `subject` has no
-- record of an `absent` kind, and it has one of the kind `present`. Null asks for nothing.
create function saltern_append(
    origin bigint, known_key_epoch bigint, subject bytea, absent text[], present text,
    kinds text[], keys bytea[], parts bytea[], bodies bytea[], reports text[], replaces boolean[],
    contents bigint[], lengths integer[]
) returns bigint language plpgsql as $$
declare
    head saltern_cluster;
begin
    select * into head from saltern_cluster for update;
    if head.key_epoch <> known_key_epoch then
        return null;
    end if;
    if subject is not null and (
        exists (select from saltern_records where kind = any (absent) and key = subject and body is not null)
        or present is not null
            and not exists (select from saltern_records where kind = present and key = subject and body is not null)
    ) then
        return null;
    end if;

    if kinds && array['secrets', 'minions'] then
        head.key_epoch := greatest(head.key_epoch, (
            select head.seq + max(place)
            from unnest(kinds, keys, replaces) with ordinality as new (kind, key, replacing, place)
            where new.kind = 'secrets' or new.kind = 'minions' and replacing and exists (
                select from saltern_records as old where old.kind = 'minions' and old.key = new.key and old.body is not null
            )
        ));
    end if;
    if true = any (replaces) then
        insert into saltern_records (seq, kind, key, part, body, report, node, content, bytes)
        select distinct on (kind, key, part) head.seq + place, kind, key, part, body, report, origin, content, bytes
        from unnest(kinds, keys, parts, bodies, reports, replaces, contents, lengths)
            with ordinality as new (kind, key, part, body, report, replacing, content, bytes, place)
        where replacing
        order by kind, key, part, place desc
        on conflict (kind, key, part) where key is not null do update
        set seq = excluded.seq, body = excluded.body, report = excluded.report, node = origin,
            content = excluded.content, bytes = excluded.bytes, written = clock_timestamp();
    end if;
    insert into saltern_records (seq, kind, key, part, body, report, node, content, bytes)
    select head.seq + place, kind, key, part, body, report, origin, content, bytes
    from unnest(kinds, keys, parts, bodies, reports, replaces, contents, lengths)
        with ordinality as new (kind, key, part, body, report, replacing, content, bytes, place)
    where not replacing
    on conflict do nothing;

    if cardinality(array_remove(contents, null)) > 0 then
        delete from saltern_loose where content = any (array(
            select content from saltern_records where seq between head.seq + 1 and head.seq + cardinality(kinds)
        ));
    end if;

    update saltern_cluster set seq = head.seq + cardinality(kinds), key_epoch = head.key_epoch;
    perform pg_notify('saltern', origin::text);
    return head.seq + cardinality(kinds);
end $$;

create view saltern_reports as
select kind, key, part, written, coalesce(record.report, (
    select string_agg(piece.report, '' order by place) from saltern_pieces as piece where piece.content = record.content
))::jsonb as report
from saltern_records as record;

create or replace view saltern_jids as
select encode(key, 'escape')::varchar as jid, report as load from saltern_reports where kind = 'job';

create or replace view saltern_returns as
select
    (report ->> 'fun')::varchar as fun,
    encode(key, 'escape')::varchar as jid,
    report -> 'return' as return,
    convert_from(part, 'UTF8')::varchar(255) as id,
    coalesce(report ->> 'success', 'false')::varchar(10) as success,
    report as full_ret,
    written as alter_time
from saltern_reports where kind = 'return';
