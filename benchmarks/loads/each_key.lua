-- For wrk: asks for each of the paths that follow `--` on its command line, in turn.
local requests, turn = {}, 0

function init(paths)
    for n, path in ipairs(paths) do
        requests[n] = wrk.format("POST", path)
    end
end

function request()
    turn = turn % #requests + 1
    return requests[turn]
end

function done(summary)
    local errors = summary.errors
    local failed = errors.connect + errors.read + errors.write + errors.status + errors.timeout
    local report = '{"answered": %d, "failed": %d, "microseconds": %d}'
    print(report:format(summary.requests, failed, summary.duration))
end
