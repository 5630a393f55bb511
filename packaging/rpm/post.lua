-- Never enables or starts the service: that would stop a running salt-master.
local is_upgrade = tonumber(arg[2]) > 1
if not is_upgrade then
    io.write("saltern is installed but not started; see /usr/share/doc/saltern/docs/migration.md\n")
end
if posix.access("/run/systemd/system") then
    os.execute("systemctl daemon-reload")
    if is_upgrade then
        os.execute("systemctl try-restart saltern.service || echo 'saltern did not restart; run: master check' >&2")
    end
end
