-- Times are seconds since the epoch, by the server's clock. A row whose `expires` has passed is
-- retired, and `unibus_sweep` clears what it owned. Until a topic has a group, its history is what
-- its first groups get, and `early` counts what was published.
--
-- The statistics of a drained queue say that it is empty, and then every plan costs the same, also
-- one that reads a whole index for each row. So each statement leaves the planner one way: a join
-- is by `unibus_is`, a subquery has OFFSET 0 or its index's ORDER BY, and `+ 0` rules an index out.
CREATE TABLE unibus_format AS SELECT 1 AS version;
CREATE TABLE unibus_topics (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, namespace text NOT NULL, name text,
    ordered boolean NOT NULL, partitions integer NOT NULL, retention float8 NOT NULL,
    durable boolean NOT NULL, history bigint NOT NULL, horizon bigint NOT NULL DEFAULT 0,
    cut float8 NOT NULL DEFAULT 0, early bigint, expires float8, UNIQUE (namespace, name));
CREATE TABLE unibus_groups (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, topic bigint NOT NULL, name text,
    lost bigint NOT NULL DEFAULT 0, expires float8, UNIQUE (topic, name));
CREATE TABLE unibus_messages (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, topic bigint NOT NULL,
    stored float8 NOT NULL, due float8 NOT NULL, lane integer NOT NULL, published boolean NOT NULL,
    key text, headers text NOT NULL, body bytea NOT NULL);
CREATE INDEX ON unibus_messages (topic, due);
-- Published, and not yet given to the groups. Being here is what makes a message owed, so a late
-- commit cannot be passed over. `xact` only shortens a search: it may be from another cluster.
CREATE TABLE unibus_incoming (
    topic bigint, message bigint, xact xid8 NOT NULL DEFAULT pg_current_xact_id(),
    PRIMARY KEY (topic, message));
CREATE INDEX ON unibus_incoming ((topic + 0), xact);
-- What a group is owed. `due` is the end of a wait or a lease, or NULL behind its key's oldest.
-- `lane` is twice the priority or partition, plus 1 for what must not queue behind a backlog.
-- `since` is when it fell due. A key's oldest has that for the whole key, and its `note` if any.
CREATE TABLE unibus_entries (
    message bigint, id bigint GENERATED ALWAYS AS IDENTITY, grp bigint NOT NULL,
    since float8 NOT NULL, due float8, token bigint, lane integer NOT NULL,
    count integer NOT NULL DEFAULT 0, key text, note text, PRIMARY KEY (message, id));
CREATE INDEX ON unibus_entries (grp, key) WHERE note IS NOT NULL;
CREATE INDEX ON unibus_entries (grp, lane, due);
CREATE INDEX ON unibus_entries (grp, key, id) WHERE key IS NOT NULL;
-- Kept for replay. `position` is how many bytes the topic had taken by then.
CREATE TABLE unibus_history (
    topic bigint, position bigint, stored float8 NOT NULL, messages bigint[] NOT NULL,
    PRIMARY KEY (topic, position));
-- Perhaps needed no more. Two groups that finish at once cannot tell which was the last.
CREATE TABLE unibus_finished (
    topic bigint, id bigint GENERATED ALWAYS AS IDENTITY, messages bigint[] NOT NULL,
    PRIMARY KEY (topic, id));
CREATE TABLE unibus_side_queues (
    grp bigint, kind text, id bigint GENERATED ALWAYS AS IDENTITY, expires float8 NOT NULL,
    headers text NOT NULL, body bytea NOT NULL, PRIMARY KEY (grp, kind, id));
CREATE INDEX ON unibus_side_queues (grp, expires);
CREATE TABLE unibus_state (
    namespace text, key text, value text NOT NULL, PRIMARY KEY (namespace, key));

CREATE FUNCTION unibus_now() RETURNS float8 LANGUAGE sql
AS $$ SELECT date_part('epoch', clock_timestamp()) $$;

-- An equality that only a look-up can serve. For `=`, a whole index would count as sorted input.
CREATE FUNCTION unibus_is(_key bigint, _value bigint) RETURNS boolean LANGUAGE sql IMMUTABLE
AS $$ SELECT _key BETWEEN _value AND _value $$;

-- Held while entries are made, or a key's turn passes on. No publish takes it.
CREATE FUNCTION unibus_lock(_topic bigint) RETURNS void LANGUAGE sql
AS $$ SELECT pg_advisory_xact_lock(1970170210, (_topic % 2147483647)::integer) $$;

CREATE FUNCTION unibus_topic(_namespace text, _name text) RETURNS unibus_topics
LANGUAGE plpgsql AS $$ DECLARE t unibus_topics; BEGIN
    SELECT * INTO t FROM unibus_topics WHERE namespace = _namespace AND name = _name;
    IF FOUND THEN RETURN t; END IF;
    RAISE no_data_found USING MESSAGE =
        format('There is no topic "%s" in the namespace "%s".', _name, _namespace);
END $$;

CREATE FUNCTION unibus_group(_namespace text, _topic text, _name text) RETURNS bigint
LANGUAGE plpgsql AS $$ DECLARE g bigint; BEGIN
    SELECT u.id INTO g FROM unibus_topics t JOIN unibus_groups u ON u.topic = t.id
    WHERE t.namespace = _namespace AND t.name = _topic AND u.name = _name FOR KEY SHARE OF u;
    IF FOUND THEN RETURN g; END IF;
    RAISE no_data_found USING MESSAGE =
        format('There is no group "%s" on the topic "%s".', _name, _topic);
END $$;

CREATE FUNCTION unibus_promote(_group bigint, _keys text[], _since float8[] DEFAULT NULL)
RETURNS void LANGUAGE plpgsql AS $$ BEGIN
    UPDATE unibus_entries e SET due = unibus_now(), since = greatest(e.since, k.since)
    FROM (SELECT DISTINCT * FROM unnest(_keys, _since)) k (key, since), LATERAL (
        SELECT message, id FROM unibus_entries WHERE grp = _group AND key = k.key
        ORDER BY id LIMIT 1) head
    WHERE unibus_is(e.message, head.message) AND e.id = head.id AND e.due + 0 IS NULL;
END $$;

-- Make a group owed these messages, in this order.
CREATE FUNCTION unibus_owe(t unibus_topics, _group bigint, _messages bigint[]) RETURNS void
LANGUAGE plpgsql AS $$ DECLARE keys text[]; BEGIN
    WITH added AS (
        INSERT INTO unibus_entries (message, grp, since, due, lane, key)
        SELECT m.id, _group, m.due, CASE WHEN key IS NULL THEN greatest(m.due, unibus_now()) END,
            m.lane * 2 + (m.due > m.stored OR NOT m.published)::integer, m.key
        FROM unnest(_messages) WITH ORDINALITY u (id, n)
        JOIN unibus_messages m ON unibus_is(m.id, u.id) ORDER BY n RETURNING key)
    SELECT array_agg(key) INTO keys FROM added WHERE key IS NOT NULL;
    IF t.ordered THEN PERFORM unibus_promote(_group, keys); END IF;
END $$;

-- Store messages for a topic or, given its name, for one group. Returns the topic's id.
CREATE FUNCTION unibus_send(_namespace text, _topic text, _group text, _delays float8[],
    _lanes integer[], _keys text[], _headers text[], _bodies bytea[]) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE t unibus_topics := unibus_topic(_namespace, _topic); now float8 := unibus_now();
    ids bigint[];
BEGIN
    WITH added AS (
        INSERT INTO unibus_messages (topic, stored, due, lane, published, key, headers, body)
        SELECT t.id, now, now + delay, lane % CASE WHEN t.ordered THEN t.partitions ELSE 10 END,
            _group IS NULL, CASE WHEN t.ordered THEN key END, headers, body
        FROM unnest(_delays, _lanes, _keys, _headers, _bodies) u (delay, lane, key, headers, body)
        RETURNING id)
    SELECT array_agg(id ORDER BY id) INTO ids FROM added;
    IF _group IS NULL THEN
        INSERT INTO unibus_incoming (topic, message) SELECT t.id, unnest(ids);
    ELSE
        IF t.ordered THEN PERFORM unibus_lock(t.id); END IF;
        PERFORM unibus_owe(t, unibus_group(_namespace, _topic, _group), ids);
    END IF;
    RETURN t.id;
END $$;

CREATE FUNCTION unibus_position(_topic bigint) RETURNS bigint LANGUAGE plpgsql AS $$ BEGIN
    RETURN coalesce((SELECT position FROM unibus_history WHERE topic = _topic
        ORDER BY position DESC LIMIT 1), 0);
END $$;

-- Give the oldest committed messages to every group, and say whether there may be more.
CREATE FUNCTION unibus_distribute(t unibus_topics, _floor bigint) RETURNS boolean
LANGUAGE plpgsql AS $$ DECLARE ids bigint[]; BEGIN
    PERFORM unibus_lock(t.id);
    ids := ARRAY(SELECT message FROM unibus_incoming WHERE topic = t.id AND message >= _floor
        ORDER BY message LIMIT 2000);
    IF ids = '{}' THEN RETURN false; END IF;
    DELETE FROM unibus_incoming WHERE topic = t.id AND message = ANY (ids);
    PERFORM unibus_owe(t, id, ids) FROM unibus_groups WHERE topic = t.id AND name IS NOT NULL;
    INSERT INTO unibus_history SELECT t.id,
        unibus_position(t.id) + sum(octet_length(headers) + octet_length(body) + 100),
        max(stored), ids
    FROM unibus_messages WHERE id = ANY (ids) HAVING count(*) > 0;
    UPDATE unibus_topics SET early = early + cardinality(ids) WHERE id = t.id AND early >= 0;
    RETURN cardinality(ids) = 2000;
END $$;

-- Lease what is due. A snapshot that another session holds keeps dead rows in the indexes, so each
-- search starts where the caller's last one ended: the first row returned has `seen` and `floors`
-- for the next call. NULL for either means from the beginning.
CREATE FUNCTION unibus_claim(_group bigint, _limit integer, _lease float8, _token bigint,
    _lanes integer[], _room integer[], _seen text, _floors float8[])
RETURNS TABLE (message bigint, id bigint, count integer, lane integer, headers text, body bytea,
    followed boolean, note text, seen text, floors text, wait float8)
LANGUAGE plpgsql AS $$ #variable_conflict use_column
DECLARE t unibus_topics; now float8; oldest bigint; before pg_snapshot;
    server text := date_part('epoch', pg_postmaster_start_time());
BEGIN
    SELECT u.* INTO t FROM unibus_groups g JOIN unibus_topics u ON u.id = g.topic
    WHERE g.id = _group AND g.name IS NOT NULL;
    IF NOT FOUND THEN RAISE no_data_found USING MESSAGE = 'The group has been deleted.'; END IF;
    -- A lease need not outlive the server, since its holder's connection does not.
    PERFORM set_config('synchronous_commit', 'off', true);
    seen := server || ' ' || pg_current_snapshot();
    IF split_part(_seen, ' ', 1) = server THEN
        before := split_part(_seen, ' ', 2);
        SELECT min(message) INTO oldest FROM (
            SELECT message FROM unibus_incoming
            WHERE topic + 0 = t.id AND xact >= pg_snapshot_xmax(before)
            UNION ALL SELECT i.message FROM pg_snapshot_xip(before) x, LATERAL (
                SELECT message FROM unibus_incoming WHERE topic + 0 = t.id AND xact = x OFFSET 0) i
            OFFSET 0) late;
    ELSE
        SELECT message INTO oldest FROM unibus_incoming WHERE topic = t.id ORDER BY message LIMIT 1;
    END IF;
    IF oldest IS NOT NULL AND unibus_distribute(t, oldest) THEN seen := NULL; END IF;
    now := unibus_now();
    -- A second's slack is for entries whose transaction has yet to commit.
    SELECT array_agg(least(next, now - 1) ORDER BY n), min(next) FILTER (WHERE n / 2 = ANY (_lanes))
    INTO _floors, wait
    FROM generate_series(0, 2 * CASE WHEN t.ordered THEN t.partitions ELSE 10 END - 1) n
    LEFT JOIN LATERAL (SELECT due FROM unibus_entries WHERE grp = _group AND lane = n
        AND due BETWEEN coalesce(_floors[n + 1], 0) AND now + 0.5
        ORDER BY due LIMIT 1) soonest (next) ON true;
    floors := _floors;
    wait := CASE WHEN seen IS NULL THEN 0 ELSE wait - now END;
    RETURN NEXT;
    IF wait IS NULL OR wait > 0 THEN RETURN; END IF;
    RETURN QUERY WITH picked AS MATERIALIZED (
        SELECT p.* FROM unnest(_lanes, _room) l (base, room), LATERAL (
            SELECT e.* FROM unnest(ARRAY[base * 2 + 1, base * 2]) n, LATERAL (
                SELECT message, id, lane, due FROM unibus_entries
                WHERE grp = _group AND lane = n AND due BETWEEN _floors[n + 1] AND now
                ORDER BY due FOR UPDATE SKIP LOCKED) e
            LIMIT room) p
        LIMIT _limit),
    leased AS (
        UPDATE unibus_entries e
        SET due = now + _lease, token = _token, count = count + 1, lane = e.lane | 1
        FROM picked p WHERE unibus_is(e.message, p.message) AND e.id = p.id
        RETURNING e.message, e.id, e.count, p.lane, e.key, e.note, p.due)
    SELECT e.message, e.id, e.count, e.lane / 2, m.headers, m.body, e.key IS NOT NULL AND EXISTS (
        SELECT FROM unibus_entries WHERE grp = _group AND key = e.key AND id > e.id
        ORDER BY id OFFSET 0),
        e.note, NULL::text, NULL::text, NULL::float8
    FROM (SELECT * FROM leased ORDER BY lane DESC, due, id) e
    LEFT JOIN unibus_messages m ON unibus_is(m.id, e.message);
END $$;

-- Apply `_action` to the entries that still bear their token, and return the ids of those.
CREATE FUNCTION unibus_settle(_topic bigint, _group bigint, _ordered boolean, _action text,
    _wait float8, _note text, _messages bigint[], _ids bigint[], _tokens bigint[]) RETURNS bigint[]
LANGUAGE plpgsql AS $$ DECLARE kept bigint[]; keys text[]; times float8[]; BEGIN
    IF _action = 'ack' THEN
        IF _ordered THEN PERFORM unibus_lock(_topic); END IF;
        WITH gone AS (
            DELETE FROM unibus_entries e USING unnest(_messages, _ids, _tokens) u (m, i, t)
            WHERE unibus_is(e.message, m) AND (e.id, e.token) = (i, t)
            RETURNING id, key, least(CASE WHEN note IS NULL THEN since END, unibus_now()) AS since)
        SELECT array_agg(id), array_agg(key), array_agg(since) INTO kept, keys, times FROM gone;
        INSERT INTO unibus_finished (topic, messages) VALUES (_topic, _messages);
        IF _ordered THEN PERFORM unibus_promote(_group, keys, times); END IF;
    ELSE
        WITH changed AS (
            UPDATE unibus_entries e SET due = unibus_now() + _wait, note = coalesce(_note, note),
                since = CASE WHEN _note IS NULL THEN since ELSE unibus_now() + _wait END,
                token = CASE WHEN _action = 'extend' THEN token END,
                count = CASE _action WHEN 'aside' THEN 0 WHEN 'release' THEN count - 1
                    ELSE count END
            FROM unnest(_messages, _ids, _tokens) u (m, i, t)
            WHERE unibus_is(e.message, m) AND (e.id, e.token) = (i, t) RETURNING id)
        SELECT array_agg(id) INTO kept FROM changed;
    END IF;
    RETURN coalesce(kept, '{}');
END $$;

-- Make a group owed the history from `_since`, ahead of what it has yet to start.
CREATE FUNCTION unibus_rewind(_namespace text, _topic text, _name text, _since float8) RETURNS void
LANGUAGE plpgsql AS $$ DECLARE t unibus_topics; g bigint; ids bigint[]; BEGIN
    PERFORM unibus_lock((unibus_topic(_namespace, _topic)).id);
    t := unibus_topic(_namespace, _topic);
    g := unibus_group(_namespace, _topic, _name);
    IF _since > 0 AND _since <= t.cut AND t.cut + t.retention > unibus_now() THEN
        RAISE feature_not_supported USING MESSAGE = format(
            'postgres has kept only the messages of "%s" that were stored after %s, because the '
            'option history_bytes is %s. Ask for a later time or for "earliest", and raise '
            'history_bytes to keep more from now on.', _topic, to_timestamp(t.cut), t.history);
    END IF;
    ids := ARRAY(SELECT m.id FROM unibus_history h, unnest(h.messages) u (id)
        JOIN unibus_messages m ON unibus_is(m.id, u.id)
        WHERE h.topic = t.id AND h.stored >= _since AND m.stored >= _since
        ORDER BY h.position, m.id);
    DELETE FROM unibus_entries
    WHERE message = ANY (ids) AND grp + 0 = g AND note IS NULL
    AND (token IS NULL OR due <= unibus_now());
    PERFORM unibus_owe(t, g, ids);
END $$;

CREATE FUNCTION unibus_declare_topic(_namespace text, _topic text, _ordered boolean,
    _partitions integer, _retention float8, _durable boolean, _history bigint, _early boolean)
RETURNS void LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO unibus_topics (
        namespace, name, ordered, partitions, retention, durable, history, early)
    VALUES (_namespace, _topic, _ordered, _partitions, _retention, _durable,
        coalesce(_history, 2^20), CASE WHEN _early THEN 0 END)
    ON CONFLICT DO NOTHING;
    UPDATE unibus_topics SET history = _history
    WHERE namespace = _namespace AND name = _topic AND history <> _history;
END $$;

-- Add those that are missing, and return how many early messages they missed, if they are the
-- topic's first. A start is a time or NULL, and `_life` is for a temporary group.
CREATE FUNCTION unibus_declare_groups(_namespace text, _topic text, _names text[],
    _starts float8[], _life float8) RETURNS bigint
LANGUAGE plpgsql AS $$ DECLARE t unibus_topics; g record; first boolean; BEGIN
    PERFORM unibus_lock((unibus_topic(_namespace, _topic)).id);
    t := unibus_topic(_namespace, _topic);
    first := t.early IS NOT NULL AND _life IS NULL;
    FOR g IN SELECT * FROM unnest(_names, _starts) u (name, start)
        WHERE NOT EXISTS (SELECT FROM unibus_groups WHERE topic = t.id AND name = u.name)
    LOOP
        WHILE unibus_distribute(t, 0) LOOP END LOOP;
        INSERT INTO unibus_groups (topic, name, expires) SELECT t.id, g.name, unibus_now() + _life;
        PERFORM unibus_rewind(_namespace, _topic, g.name, coalesce(g.start, 0))
        WHERE first OR g.start IS NOT NULL;
    END LOOP;
    IF NOT first THEN RETURN 0; END IF;
    t := unibus_topic(_namespace, _topic);
    UPDATE unibus_topics SET early = NULL WHERE id = t.id;
    RETURN greatest(0, t.early - (SELECT count(*) FROM unibus_history, unnest(messages) u (id)
        JOIN unibus_messages m ON unibus_is(m.id, u.id) WHERE unibus_history.topic = t.id
        AND m.published));
END $$;

-- Retire a group or, given NULL, the topic. Its row stays a day, for publishes that commit late.
CREATE FUNCTION unibus_retire(_namespace text, _topic text, _name text) RETURNS bigint
LANGUAGE plpgsql AS $$ DECLARE t unibus_topics := unibus_topic(_namespace, _topic); BEGIN
    PERFORM unibus_lock(t.id);
    UPDATE unibus_groups SET name = NULL, expires = 0
    WHERE topic = t.id AND name = coalesce(_name, name);
    UPDATE unibus_topics SET name = NULL, early = NULL, retention = '-infinity',
    expires = unibus_now() + 86400 WHERE id = t.id AND _name IS NULL;
    RETURN t.id;
END $$;

-- One short step of a topic's upkeep. Says whether there may be more to do.
CREATE FUNCTION unibus_sweep(_topic bigint) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE t unibus_topics; now float8 := unibus_now(); more boolean; g record; ids bigint[] := '{}';
    old bigint[];
BEGIN
    PERFORM set_config('synchronous_commit', 'off', true), unibus_lock(_topic);
    SELECT * INTO t FROM unibus_topics WHERE id = _topic;
    IF NOT FOUND THEN RETURN false; END IF;
    -- Expiry waits for this, or it would take messages that no group had been counted as owed.
    IF unibus_distribute(t, 0) THEN RETURN true; END IF;
    FOR g IN UPDATE unibus_groups SET name = NULL WHERE topic = t.id AND expires <= now RETURNING id
    LOOP
        WITH gone AS (DELETE FROM unibus_entries e
            USING (SELECT message, id FROM unibus_entries WHERE grp = g.id LIMIT 2000) u (m, i)
            WHERE unibus_is(e.message, m) AND e.id = i RETURNING message)
        SELECT ids || array_agg(message) INTO ids FROM gone;
        DELETE FROM unibus_groups WHERE id = g.id
        AND NOT EXISTS (SELECT FROM unibus_entries WHERE grp = g.id)
        AND NOT EXISTS (SELECT FROM unibus_side_queues WHERE grp = g.id);
        more := more OR NOT FOUND;
    END LOOP;
    DELETE FROM unibus_side_queues WHERE ctid = ANY (ARRAY(
        SELECT s.ctid FROM unibus_groups u, LATERAL (SELECT ctid FROM unibus_side_queues
            WHERE grp = u.id AND expires <= CASE WHEN u.name IS NULL THEN 'infinity' ELSE now END
            ORDER BY expires OFFSET 0) s
        WHERE u.topic = t.id LIMIT 2000));
    more := more OR FOUND;
    -- What is being handled stays, with all that waits behind it.
    old := ARRAY(SELECT id FROM unibus_messages m WHERE topic = t.id AND due <= now - t.retention
        AND NOT EXISTS (SELECT FROM unibus_entries e WHERE e.message = m.id AND (
            e.token IS NOT NULL AND e.due > now OR (SELECT token IS NOT NULL AND due > now
                FROM unibus_entries WHERE grp = e.grp AND key = e.key ORDER BY id LIMIT 1))
            OFFSET 0)
        ORDER BY due LIMIT 2000);
    more := more OR cardinality(old) = 2000;
    -- So does a key with a note, and for one retention after it. The new date, a minute ahead for
    -- a short retention's sake, keeps each sweep from reading its messages again.
    UPDATE unibus_messages m SET due = now + 60 WHERE id = ANY (old) AND EXISTS (
        SELECT FROM unibus_entries e WHERE e.message = m.id AND (
            SELECT note IS NOT NULL OR since > now - t.retention
            FROM unibus_entries WHERE grp = e.grp AND key = e.key ORDER BY id LIMIT 1) OFFSET 0);
    old := ARRAY(SELECT id FROM unibus_messages WHERE id = ANY (old) AND due + t.retention <= now);
    FOR g IN WITH gone AS (DELETE FROM unibus_entries
        WHERE message = ANY (old) AND (token IS NULL OR due <= now) RETURNING grp, key)
        SELECT grp, count(*), array_agg(key) AS keys FROM gone GROUP BY grp
    LOOP
        UPDATE unibus_groups SET lost = lost + g.count WHERE id = g.grp;
        PERFORM unibus_promote(g.grp, g.keys);
    END LOOP;
    IF t.early IS NOT NULL THEN t.history := greatest(t.history, 64 * 2^20); END IF;
    FOR g IN DELETE FROM unibus_history WHERE topic = t.id AND position = ANY (ARRAY(
        SELECT position FROM unibus_history WHERE topic = t.id ORDER BY position LIMIT 500))
        AND (t.early IS NULL AND stored <= now - t.retention
            OR position + t.history <= (SELECT unibus_position(t.id))) RETURNING *
    LOOP
        ids := ids || g.messages;
        t.horizon := greatest(t.horizon, g.messages[cardinality(g.messages)]);
        t.cut := greatest(t.cut, g.stored);
    END LOOP;
    IF FOUND THEN UPDATE unibus_topics SET horizon = t.horizon, cut = t.cut WHERE id = t.id; END IF;
    WITH gone AS (DELETE FROM unibus_finished WHERE topic = t.id AND id = ANY (ARRAY(
        SELECT id FROM unibus_finished WHERE topic = t.id ORDER BY id LIMIT 500)) RETURNING *)
    SELECT ids || array_agg(m) INTO ids FROM gone, unnest(messages) m;
    DELETE FROM unibus_messages m WHERE id = ANY (ids || old)
    AND (NOT published OR id + 0 <= t.horizon OR due <= now - t.retention)
    AND NOT EXISTS (SELECT FROM unibus_entries WHERE message = m.id OFFSET 0);
    more := coalesce(more, false) OR cardinality(ids) >= 500;
    DELETE FROM unibus_topics WHERE id = t.id AND expires <= now AND NOT more;
    RETURN more;
END $$;

-- Hold every plan to the indexes, and vacuum by the number of dead rows, never with the lock that
-- truncating takes.
DO $$ DECLARE item text; BEGIN
    FOR item IN SELECT p.oid::regprocedure FROM pg_proc p JOIN pg_language l ON l.oid = prolang
        WHERE pronamespace = current_schema()::regnamespace AND lanname = 'plpgsql'
        AND proname LIKE 'unibus\_%'
    LOOP
        EXECUTE 'ALTER FUNCTION ' || item || ' SET search_path FROM CURRENT SET jit = off'
            ' SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off'
            ' SET enable_mergejoin = off SET enable_material = off SET enable_sort = off'
            ' SET plan_cache_mode = force_generic_plan';
    END LOOP;
    FOREACH item IN ARRAY '{messages,incoming,entries,history,finished,state}'::text[] LOOP
        EXECUTE 'ALTER TABLE unibus_' || item || ' SET (vacuum_truncate = false,'
            ' autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 1000)';
    END LOOP;
END $$;
