-- Keys, caches and logs are shared with Salt, so they stay.
if tonumber(arg[2]) == 0 then
    -- cargo-generate-rpm lists no directories. Each goes only if it is empty.
    for _, directory in ipairs({ "doc/saltern/conf", "doc/saltern/docs", "doc/saltern", "licenses/saltern" }) do
        posix.rmdir("/usr/share/" .. directory)
    end
    if posix.access("/run/systemd/system") then
        os.execute("systemctl daemon-reload")
    end
end
