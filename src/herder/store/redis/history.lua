-- Every operation on history; Redis runs each atomically. ARGV is the operation's name, then its arguments.
-- A `key` is TENANT:ID, and neither part holds a colon or a space. Times are Redis's own, in milliseconds.
--
-- herder:response:KEY       hash: parent, children, created, lease, context, input, output, body, events, names
-- herder:leaves             keys of the responses that none continues, by time of creation
-- herder:conversation:KEY   hash: body, context, appended, and item:NAME and context:NAME for each item
-- herder:order:KEY          a conversation's item names, by place
-- herder:conversations      keys of the conversations, by time of the last write
-- herder:item:TENANT:NAME   the hashes that hold an item of that name

local call = redis.call
local LEAVES, CONVERSATIONS = 'herder:leaves', 'herder:conversations'
local NO_CONVERSATION, NO_ITEM = -1, -2

local clock = call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

local function response(key) return 'herder:response:' .. key end
local function conversation(key) return 'herder:conversation:' .. key end
local function order(key) return 'herder:order:' .. key end
local function sibling(key, name) return string.match(key, '^[^:]*:') .. name end
local function holders(key, name) return 'herder:item:' .. sibling(key, name) end
local function words(text) return string.gmatch(text, '%S+') end

local function index(key, names)
  for name in words(names) do call('ZADD', holders(key, name), 0, response(key)) end
end

local function drop_response(key)
  local parent, names = unpack(call('HMGET', response(key), 'parent', 'names'))
  call('ZREM', LEAVES, key)
  if not parent then return 0 end
  call('UNLINK', response(key))
  for name in words(names) do call('ZREM', holders(key, name), response(key)) end
  local parent_key = sibling(key, parent)
  local created = call('HGET', response(parent_key), 'created')
  if created and call('HINCRBY', response(parent_key), 'children', -1) == 0 then
    call('ZADD', LEAVES, created, parent_key)
  end
  return 1
end

local function drop_conversation(key)
  local names = call('ZRANGE', order(key), 0, -1)
  call('UNLINK', conversation(key), order(key))
  call('ZREM', CONVERSATIONS, key)
  for _, name in ipairs(names) do call('ZREM', holders(key, name), conversation(key)) end
  return #names
end

-- ARGV holds a name and a packed item for each, from `first` on.
local function append(key, context, first)
  for i = first, #ARGV, 2 do
    local name = ARGV[i]
    call('HSET', conversation(key), 'item:' .. name, ARGV[i + 1], 'context:' .. name, context)
    call('ZADD', order(key), call('HINCRBY', conversation(key), 'appended', 1), name)
    call('ZADD', holders(key, name), 0, conversation(key))
  end
  call('ZADD', CONVERSATIONS, now, key)
end

local operations, on_conversation = {}, {}

function operations.create_response(key, version, parent, lease, context, input, body, names)
  local parent_key = sibling(key, parent)
  if parent ~= '' and call('EXISTS', response(parent_key)) == 0 then return 0 end
  call('HSET', response(key), 'parent', parent, 'children', 0, 'created', now, 'lease', now + lease,
    'context', context, 'input', input, 'body', body, 'names', names)
  call('SETNX', 'herder:schema', version) -- The server may have restarted empty.
  call('ZADD', LEAVES, now, key)
  index(key, names)
  if parent ~= '' then
    call('HINCRBY', response(parent_key), 'children', 1)
    call('ZREM', LEAVES, parent_key)
  end
  return 1
end

function operations.renew(keys, lease)
  for key in words(keys) do
    if call('HEXISTS', response(key), 'lease') == 1 then call('HSET', response(key), 'lease', now + lease) end
  end
end

function operations.finish_response(key, body, output, events, names)
  local lease, known = unpack(call('HMGET', response(key), 'lease', 'names'))
  if not lease then return 0 end
  call('HSET', response(key), 'body', body, 'output', output, 'events', events, 'names', known .. ' ' .. names)
  call('HDEL', response(key), 'lease')
  index(key, names)
  return 1
end

function operations.get_response(key)
  local fields = call('HMGET', response(key), 'lease', 'parent', 'context', 'input', 'output', 'body')
  fields[1] = fields[1] and fields[1] - now
  return fields[2] and fields
end

function operations.get_state(key)
  local lease, parent = unpack(call('HMGET', response(key), 'lease', 'parent'))
  return parent and {lease and lease - now}
end

function operations.get_events(key)
  local parent, events = unpack(call('HMGET', response(key), 'parent', 'events'))
  return parent and (events or '')
end

operations.delete_response = drop_response

function operations.chain(key)
  local turns = {}
  while true do
    local turn = call('HMGET', response(key), 'parent', 'input', 'output')
    if not turn[1] then return turns end
    turns[#turns + 1] = turn
    if turn[1] == '' then return turns end
    key = sibling(key, turn[1])
  end
end

function operations.find_items(tenant, names)
  local packs, sent = {}, {}
  for name in words(names) do
    local holder = call('ZRANGE', holders(tenant .. ':', name), 0, 0)[1]
    if holder and not sent[holder] then
      local input, output, item = unpack(call('HMGET', holder, 'input', 'output', 'item:' .. name))
      sent[holder] = input
      packs[#packs + 1] = input or item
      packs[#packs + 1] = output
    end
  end
  return packs
end

function operations.create_conversation(key, version, body, context)
  call('HSET', conversation(key), 'body', body, 'context', context, 'appended', 0)
  call('SETNX', 'herder:schema', version)
  append(key, context, 6)
end

function on_conversation.get_conversation(key)
  return call('HMGET', conversation(key), 'body', 'context')
end

function on_conversation.update_conversation(key, body)
  call('HSET', conversation(key), 'body', body)
  call('ZADD', CONVERSATIONS, now, key)
end

on_conversation.delete_conversation = drop_conversation

-- Returns the index of an item that is there already, if any.
function on_conversation.append_items(key, context)
  for i = 4, #ARGV, 2 do
    if call('ZSCORE', order(key), ARGV[i]) then return (i - 4) / 2 end
  end
  append(key, context, 4)
end

function on_conversation.list_items(key, limit, direction, after)
  local reverse = direction == 'desc' and 'REV' or ''
  local start = 0
  if after then
    local rank = call('Z' .. reverse .. 'RANK', order(key), after)
    if not rank then return NO_ITEM end
    start = rank + 1
  end
  local packs = call('Z' .. reverse .. 'RANGE', order(key), start, limit == '' and -1 or start + limit - 1)
  for i, name in ipairs(packs) do packs[i] = call('HGET', conversation(key), 'item:' .. name) end
  return packs
end

function on_conversation.get_item(key, name)
  return call('HGET', conversation(key), 'item:' .. name)
end

function on_conversation.delete_item(key, name)
  call('HDEL', conversation(key), 'item:' .. name, 'context:' .. name)
  call('ZREM', holders(key, name), conversation(key))
  return call('ZREM', order(key), name)
end

function operations.sweep(age, batch)
  local function oldest(set) return call('ZRANGEBYSCORE', set, '-inf', now - age, 'LIMIT', 0, 1)[1] end
  local left = tonumber(batch)
  while left > 0 do
    local key = oldest(LEAVES)
    if not key then
      key = oldest(CONVERSATIONS)
      if not key then return 0 end
      left = left - drop_conversation(key)
    elseif tonumber(call('HGET', response(key), 'lease') or 0) > now then
      call('ZADD', LEAVES, now + 1, key)
    else
      drop_response(key)
    end
    left = left - 1
  end
  return 1
end

local name, key = ARGV[1], ARGV[2]
-- A conversation that has lost one of its two keys to eviction is gone, not shorter.
if on_conversation[name] and call('HLEN', conversation(key)) ~= 3 + 2 * call('ZCARD', order(key)) then
  return NO_CONVERSATION
end
return (operations[name] or on_conversation[name])(unpack(ARGV, 2, math.min(#ARGV, 9)))
