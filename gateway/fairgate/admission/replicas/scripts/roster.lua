-- Joins, renews or ends a session, and publishes the roster if that has changed.
-- The roster travels with the replicas' letters, so all of them see both in one order.
local members_key, leases_key = KEYS[1], KEYS[2]
local action, session, channel, pools, peers = ARGV[1], ARGV[2], ARGV[3], ARGV[4], ARGV[5]
local timeout, lifetime = tonumber(ARGV[6]), tonumber(ARGV[7])
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local changed = action ~= 'beat'

local function replica_of(name) return string.match(name, '^[^.]+') end

local members, known = {}, {}
local stored = redis.call('HGETALL', members_key)
for i = 1, #stored, 2 do
  local name, member = stored[i], cjson.decode(stored[i + 1])
  if member.expires <= now or (action ~= 'beat' and replica_of(name) == replica_of(session)) then
    redis.call('HDEL', members_key, name)
    changed = true
  else
    members[name], known[replica_of(name)] = member, true
  end
end

-- A closed subscription is a crash or a gap, and need not be waited out in full.
local absent, anyone_ready = {}, false
for name, member in pairs(members) do
  if redis.call('PUBSUB', 'NUMSUB', channel .. ':' .. name)[2] == 0 then
    absent[name], member.expires = true, math.min(member.expires, now + timeout)
  elseif member.ready then
    anyone_ready = true
  end
end

if action == 'join' then
  members[session] = {since = now, ready = false}
  -- After an outage, the others are still out there with what they hold. Keep their places.
  for peer in string.gmatch(anyone_ready and '' or peers, '%S+') do
    if not known[peer] and peer ~= replica_of(session) then
      members[peer .. '.0'] = {since = now, ready = false, pools = '', expires = now + timeout}
      absent[peer .. '.0'] = true
    end
  end
end
local own = members[session]
if own then
  changed = changed or own.pools ~= pools
  own.pools, own.expires = pools, now + lifetime
end

local by_age = {}
for name, member in pairs(members) do
  if not member.ready and next(absent) == nil then member.ready, changed = true, true end
  if member.ready and not absent[name] then by_age[#by_age + 1] = name end
  redis.call('HSET', members_key, name, cjson.encode(member))
end
table.sort(by_age, function(a, b) return members[a].since < members[b].since end)

-- A lease lasts as long as its holder's session, whose name therefore fences it.
local leases = {}
stored = redis.call('HGETALL', leases_key)
for i = 1, #stored, 2 do
  if members[stored[i + 1]] then leases[stored[i]] = stored[i + 1]
  else redis.call('HDEL', leases_key, stored[i]) end
end
for _, name in ipairs(by_age) do
  for pool in string.gmatch(members[name].pools, '%S+') do
    if not leases[pool] then
      leases[pool], changed = name, true
      redis.call('HSET', leases_key, pool, name)
    end
  end
end

if changed then
  local roster = {members = members, leases = leases}
  redis.call('PUBLISH', channel, cjson.encode({sender = '', topic = 'roster', body = roster}))
end
return own and 1 or 0
