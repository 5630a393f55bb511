local is_removal = tonumber(arg[2]) == 0
if is_removal then
    if posix.access("/run/systemd/system") then
        os.execute("systemctl stop saltern.service")
    end
    -- Left enabled, it would displace salt-master at the first boot after it is installed again.
    if posix.access("/usr/bin/systemctl") then
        os.execute("systemctl --no-reload disable saltern.service")
    end
    if posix.readlink("/etc/systemd/system/salt-master.service") == "/dev/null" then
        io.write("salt-master.service is still masked; to go back to it, run: systemctl unmask salt-master salt-api\n")
    end
end
