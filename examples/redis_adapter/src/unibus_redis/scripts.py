"""What runs on the server. A script is atomic, so no race or crash can leave one half done.

Each gets a topic's key as KEYS[1], and a group's name (or "") ahead of its own arguments.
"""

_COMMON = """
local call, topic, group = redis.call, KEYS[1], table.remove(ARGV, 1)
local groups = topic .. ':groups'
local time = call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local function key(suffix, name) return topic .. ':' .. (name or group) .. ':' .. suffix end
local queue, workers = key('queue'), key('workers')

-- An entry's id begins with the time at which it was stored.
local function trim(stream, seconds)
    call('XTRIM', stream, 'MINID', math.max(0, math.floor(now - seconds * 1000)))
end

local function expire(name)
    trim(key('queue', name), cjson.decode(call('GET', topic)).retention)
    local dead_retention = call('HGET', groups, name)
    trim(key('dead', name), dead_retention)
    trim(key('trial', name), dead_retention)
end

local function newest(stream)
    local entry = call('XREVRANGE', stream, '+', '-', 'COUNT', 1)[1]
    return entry and entry[1] or '0-0'
end

local function holds(worker, id) return call('XPENDING', queue, 'g', id, id, 1, worker)[1] end

local function forget_if_idle(worker)
    if #call('XPENDING', queue, 'g', '-', '+', 1, worker) == 0 then
        call('XGROUP', 'DELCONSUMER', queue, 'g', worker)
        call('ZREM', workers, worker)
    end
end
"""

_MUST_EXIST = """
if call('EXISTS', topic) == 0 or (group ~= '' and call('HEXISTS', groups, group) == 0) then
    return redis.error_reply('NOGROUP')
end
"""


def _script(body: str, *, grows: bool = False, must_exist: bool = True) -> str:
    # A full server refuses the scripts that add data. The others have to run, to drain it.
    shebang = "#!lua" if grows else "#!lua flags=allow-oom"
    return shebang + _COMMON + (_MUST_EXIST if must_exist else "") + body


DESCRIBE = _script("return call('GET', topic)", must_exist=False)
GROUPS = _script("return call('HKEYS', groups)", must_exist=False)

# Arguments: the topic as JSON.
ADD_TOPIC = _script("call('SET', topic, ARGV[1], 'NX')", must_exist=False)

# Arguments: seconds to keep dead letters.
ADD_GROUP = _script(
    """
    if call('EXISTS', topic) == 0 then return redis.error_reply('NOGROUP') end
    local made = redis.pcall('XGROUP', 'CREATE', queue, 'g', 0, 'MKSTREAM')
    if made.err and not string.find(made.err, 'BUSYGROUP') then return made end
    call('HSET', groups, group, ARGV[1])
    """,
    must_exist=False,
)

DROP_GROUP = _script("call('HDEL', groups, group)", must_exist=False)

# Arguments: a key.
DROP_KEY = _script("call('UNLINK', ARGV[1])", must_exist=False)

# Arguments: a key's suffix; then for each message its due time or "", a length, and its fields.
SEND = _script(
    """
    for _, name in ipairs(group == '' and call('HKEYS', groups) or {group}) do
        local at = 2
        while ARGV[at] do
            local due, last = ARGV[at], at + 1 + ARGV[at + 1]
            local stream = key(due == '' and ARGV[1] or 'parked', name)
            local id = call('XADD', stream, '*', unpack(ARGV, at + 2, last))
            if due ~= '' then call('ZADD', key('due', name), due, id) end
            at = last + 1
        end
        expire(name)
    end
    """,
    grows=True,
)

# Arguments: worker, lease in ms, limit, the worker's time.
# Returns {id, fields, count} for each message, and if there is none, the id to wait behind.
TAKE = _script("""
    local worker, limit, taken = ARGV[1], tonumber(ARGV[3]), {}
    expire(group)
    call('ZADD', workers, now + ARGV[2], worker)

    for _, id in ipairs(call('ZRANGE', key('due'), 0, ARGV[4], 'BYSCORE', 'LIMIT', 0, 256)) do
        local entry = call('XRANGE', key('parked'), id, id)[1]
        if entry then call('XADD', queue, '*', unpack(entry[2])) end
        call('XDEL', key('parked'), id)
        call('ZREM', key('due'), id)
    end

    -- Not XAUTOCLAIM: it would judge the holder by this worker's lease, which may be shorter.
    for _, gone in ipairs(call('ZRANGE', workers, 0, now, 'BYSCORE')) do
        for _, held in ipairs(call('XPENDING', queue, 'g', '-', '+', limit - #taken, gone)) do
            local entry = call('XCLAIM', queue, 'g', worker, 0, held[1])[1]
            if entry then table.insert(taken, {entry[1], entry[2], held[4] + 1}) end
        end
        forget_if_idle(gone)
        if #taken == limit then return {taken, false} end
    end

    local new = call(
        'XREADGROUP', 'GROUP', 'g', worker, 'COUNT', limit - #taken, 'STREAMS', queue, '>')
    for _, entry in ipairs(new and new[1][2] or {}) do
        table.insert(taken, {entry[1], entry[2], 1})
    end
    return {taken, #taken == 0 and newest(queue)}
""")

# Arguments: worker, lease in ms, "ack", "release" or "extend", ids. Returns those that are lost.
SETTLE = _script("""
    local worker, action, lost = ARGV[1], ARGV[3], {}
    call('ZADD', workers, now + ARGV[2], worker)
    for at = 4, #ARGV do
        local id = ARGV[at]
        local held = holds(worker, id)
        if not held then
            table.insert(lost, id)
        elseif action == 'ack' then
            call('XACK', queue, 'g', id)
            call('XDEL', queue, id)
        elseif action == 'release' then
            -- To a worker whose lease is always over, and without counting as a delivery.
            call('XCLAIM', queue, 'g', 'nobody', 0, id, 'RETRYCOUNT', held[4] - 1, 'JUSTID')
            call('ZADD', workers, 0, 'nobody')
        end
    end
    return lost
""")

# Arguments: worker.
LEAVE = _script("""
    call('ZADD', workers, 0, ARGV[1])
    forget_if_idle(ARGV[1])
""")

# Returns the counts of ready, in flight, delayed and dead.
STATS = _script("""
    expire(group)
    local held = 0
    for _, holder in ipairs(call('XPENDING', queue, 'g')[4] or {}) do
        local lease_ends = tonumber(call('ZSCORE', workers, holder[1]) or 0)
        if lease_ends > now then held = held + holder[2] end
    end
    local ready = math.max(0, call('XLEN', queue) - held)
    return {ready, held, call('ZCARD', key('due')), call('XLEN', key('dead'))}
""")

# Each takes a side queue's suffix first.
SIDE_END = _script("expire(group) return newest(key(ARGV[1]))")
SIDE_PAGE = _script("return call('XRANGE', key(ARGV[1]), ARGV[2], ARGV[3], 'COUNT', ARGV[4])")
SIDE_REMOVE = _script("for at = 2, #ARGV do call('XDEL', key(ARGV[1]), ARGV[at]) end")
