-- Changes the budgets in KEYS[2..] together. With "if room", only if each has something left.
-- Returns whether it did, then for each: its period's start, what is spent, what others hold, and
-- whether it had room.
-- Lua's numbers are exact to 9 x 10^15, so an amount is two of them, in base 10^15.
local BASE = 1e15
local function parse(text)
  return {tonumber(string.sub(text, 1, -16)) or 0, tonumber(string.sub(text, -15))}
end
local function show(a)
  if a[1] == 0 then return string.format('%.0f', a[2]) end
  return string.format('%.0f%015.0f', a[1], a[2])
end
local function less(a, b) return a[1] < b[1] or (a[1] == b[1] and a[2] < b[2]) end
local function add(a, b)
  local low = a[2] + b[2]
  if low >= BASE then return {a[1] + b[1] + 1, low - BASE} end
  return {a[1] + b[1], low}
end
local function subtract(a, b)
  if not less(b, a) then return {0, 0} end
  if a[2] < b[2] then return {a[1] - b[1] - 1, a[2] - b[2] + BASE} end
  return {a[1] - b[1], a[2] - b[2]}
end

local members_key, session, action = KEYS[1], ARGV[1], ARGV[2]
if redis.call('HEXISTS', members_key, session) == 0 then return false end

local budgets, allowed = {}, true
for n = 2, #KEYS do
  local starts, ends, floor, limit, hold, free, spend = unpack(ARGV, 7 * n - 11, 7 * n - 5)
  local b = {starts = starts, spent = {0, 0}, own = {0, 0}, others = {0, 0}}
  local stored = redis.call('HGETALL', KEYS[n])
  for i = 1, #stored, 2 do
    local field, value = stored[i], stored[i + 1]
    if field == 'starts' then b.starts = value
    elseif field == 'spent' then b.spent = parse(value)
    elseif field == session then b.own = parse(value)
    elseif redis.call('HEXISTS', members_key, field) == 1 then b.others = add(b.others, parse(value))
    else redis.call('HDEL', KEYS[n], field) end
  end
  -- The first replica to reach a new period begins it. One whose clock is behind counts toward it.
  if tonumber(b.starts) < tonumber(starts) then b.starts, b.spent = starts, {0, 0} end
  if b.starts == starts then
    b.ends = tonumber(ends)
    if less(b.spent, parse(floor)) then b.spent = parse(floor) end
  end
  b.room = less(add(b.spent, add(b.own, b.others)), parse(limit))
  allowed = allowed and (b.room or action ~= 'if room')
  b.hold, b.free, b.spend = parse(hold), parse(free), parse(spend)
  budgets[n] = b
end

local answer = {allowed and 1 or 0}
for n = 2, #KEYS do
  local b = budgets[n]
  if allowed then b.spent, b.own = add(b.spent, b.spend), subtract(add(b.own, b.hold), b.free) end
  if action ~= 'look' then
    redis.call('HSET', KEYS[n], 'starts', b.starts, 'spent', show(b.spent), session, show(b.own))
    if b.ends then redis.call('EXPIREAT', KEYS[n], b.ends + 86400) end
  end
  answer[n] = table.concat({b.starts, show(b.spent), show(b.others), b.room and 1 or 0}, ' ')
end
return table.concat(answer, ',')
