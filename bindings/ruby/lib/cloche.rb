# frozen_string_literal: true

require_relative "cloche/version"
require_relative "cloche/error"
require_relative "cloche/record"
require_relative "cloche/types"
require_relative "cloche/runtime"
require_relative "cloche/native"
require_relative "cloche/wire"
require_relative "cloche/operation"
require_relative "cloche/sandbox"
require_relative "cloche/process"
require_relative "cloche/pool"
require_relative "cloche/files"
require_relative "cloche/decisions"
require_relative "cloche/methods"

# Runs untrusted code in a microVM.
#
#   Cloche::Sandbox.create(image: "python:3.13", allow: ["api.github.com"]) do |sandbox|
#     puts sandbox.exec("python3", "-c", code, timeout: 30).stdout
#   end
module Cloche
  private_constant :Operation, :Runtime, :Wire
end
