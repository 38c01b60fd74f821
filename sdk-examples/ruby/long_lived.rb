# frozen_string_literal: true

# Runs a script in a sandbox that outlives this program, and is made on first use.
#
#   ruby long_lived.rb dev 'echo >>~/runs; wc -l <~/runs'

require "cloche"

name, script = ARGV
begin
  Cloche::Sandboxes.start(name) # This does nothing if it is running.
rescue Cloche::Error::SandboxNotFound
  Cloche::Sandbox.create(detach: true, name:, idle_timeout: "1h").close
end

# Closing it only disconnects; Cloche::Sandboxes.remove(name) ends it.
Cloche::Sandbox.connect(name) { |sandbox| print sandbox.exec("sh", "-c", script).stdout }
