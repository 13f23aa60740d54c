-- `Ledger.settle` of ledger.py, for replicas. It takes a Batch and gives an Outcome, both as JSON.
--
-- PREFIX:accounts      hash    holder -> {renewed, held, awaits, since, asked}
-- PREFIX:bucket:NAME   string  when the bucket will be full again, which is when the key expires

local prefix, holder_secs, place_secs, slot_retry_secs = KEYS[1], tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4])
local holder, held, waiting, debits, asks = unpack(cjson.decode(ARGV[1]))
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6
local accounts_key = prefix .. ':accounts'

local accounts = {}
local stored = redis.call('HGETALL', accounts_key)
for i = 1, #stored, 2 do
  local one = cmsgpack.unpack(stored[i + 1])
  if now - one.renewed > holder_secs then
    redis.call('HDEL', accounts_key, stored[i])
  else
    accounts[stored[i]] = one
  end
end
local account = accounts[holder] or {awaits = '', since = 0, asked = 0}
accounts[holder], account.held, account.renewed = account, held, now
if not waiting then account.awaits = '' end

local function is_in_line(one)
  return one.awaits ~= '' and now - one.asked <= place_secs
end

local function full_at(name)
  return math.max(tonumber(redis.call('GET', prefix .. ':bucket:' .. name)) or now, now)
end

local function debit(tokens)
  local _, name, rate, _, amount = unpack(tokens)
  local full = full_at(name) + amount / rate
  local milliseconds = math.min(math.max(math.ceil((full - now) * 1000), 1), 2 ^ 40)
  redis.call('SET', prefix .. ':bucket:' .. name, string.format('%.6f', full), 'PX', string.format('%d', milliseconds))
end

local function wait_for(need, in_line)
  local name, taken, ahead = need[2], 0, 0
  local since = in_line and account.awaits == name and is_in_line(account) and account.since or now
  for _, other in pairs(accounts) do
    taken = taken + (other.held[name] or 0)
    if other.awaits == name and other ~= account and is_in_line(other) and other.since < since then
      ahead = ahead + 1
    end
  end
  if need[1] == 'slot' then
    local _, _, limit, _, amount = unpack(need)
    return taken + ahead + amount <= limit and 0 or slot_retry_secs
  end
  local _, _, rate, burst, amount = unpack(need)
  return full_at(name) - now - (burst - math.min(amount, burst) * (1 + ahead)) / rate
end

local function take(needs, in_line)
  local refusal
  for _, need in ipairs(needs) do
    local wait = wait_for(need, in_line)
    if wait > (refusal and refusal[2] or 0) then refusal = {need[2], wait} end
  end
  if in_line then
    local awaits = refusal and refusal[1] or ''
    if awaits ~= account.awaits or not is_in_line(account) then account.since = now end
    account.awaits, account.asked = awaits, now
  end
  if refusal then return cjson.encode(refusal) end
  for _, need in ipairs(needs) do
    if need[1] == 'slot' then held[need[2]] = (held[need[2]] or 0) + need[5] else debit(need) end
  end
  return 'null'
end

for _, tokens in ipairs(debits) do debit(tokens) end
local refusals, awaited = {}, false
for i, ask in ipairs(asks) do refusals[i] = take(unpack(ask)) end
for _, other in pairs(accounts) do awaited = awaited or (other ~= account and is_in_line(other)) end
redis.call('HSET', accounts_key, holder, cmsgpack.pack(account))
redis.call('EXPIRE', accounts_key, math.ceil(holder_secs))
return '[[' .. table.concat(refusals, ',') .. '],' .. tostring(awaited) .. ']'
