# frozen_string_literal: true

module Cloche
  # Finds the folder with the library, the executable, the agent and the kernel.
  module Runtime
    LIBRARY = "libcloche_native.so"
    PACKAGED = File.expand_path("../../runtime", __dir__)

    class << self
      def folder
        @folder ||= begin
          place, folder = where
          raise missing("cloche's runtime was not found: #{place}, there is no such folder") unless folder
          unless File.file?(File.join(folder, LIBRARY))
            raise missing("cloche's runtime was not found: #{place}, #{folder.inspect} has no `#{LIBRARY}`")
          end

          folder
        end
      end

      def library = File.join(folder, LIBRARY)

      def missing(problem)
        Error::RuntimeMissing.new(
          problem, "install the gem that `make dist` builds, and unset CLOCHE_RUNTIME or point it at release #{VERSION}"
        )
      end

      private

      def where
        chosen = ENV.fetch("CLOCHE_RUNTIME", "")
        return ["CLOCHE_RUNTIME", File.absolute_path(chosen)] unless chosen.empty?
        return ["in the gem", PACKAGED] if File.directory?(PACKAGED)

        folders = ENV.fetch("PATH", "").split(File::PATH_SEPARATOR).select { |path| File.absolute_path?(path) }
        program = folders.map { |path| File.join(path, "cloche") }.find { |path| File.file?(path) && File.executable?(path) }
        ["the gem has none, and beside `cloche` on PATH", program && File.dirname(File.realpath(program))]
      end
    end
  end
end
