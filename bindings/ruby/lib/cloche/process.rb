# frozen_string_literal: true

module Cloche
  # A command that Sandbox#spawn started. One that you forget runs on while its sandbox does.
  class Process
    include Enumerable

    # @api private
    # @param running [Hash] holds this until its end is seen
    def initialize(sandbox, operation, target, running)
      @sandbox = sandbox
      @operation = operation
      @target = target
      @running = running
      running[self] = true
    end

    # Yields +:stdout+ or +:stderr+, and a binary String, as the output comes. Leaving the block early leaves
    # the command running, and the rest of its output unread.
    # @return [ExitStatus, Enumerator]
    def each
      return enum_for(:each) unless block_given?

      while (event = @operation.shift)
        yield [event.kind.to_sym, event.bytes]
      end
      wait
    end

    # Writes to the command's input, if it has +stdin_piped+ or a +terminal+, and waits for room.
    # @return [Integer] the number of bytes
    def write(*strings)
      strings.sum do |string|
        bytes = string.to_s
        next bytes.bytesize if @operation.write(bytes)

        raise Error::Closed.new(
          "nothing reads the command's input", "spawn it with `stdin_piped: true`, and write before it ends"
        )
      end
    end

    def <<(string) = tap { write(string) }

    # Ends the command's input, after all that was written.
    def close_stdin = @operation.close_input

    # Kills the command, if it still runs, with all that it started, and drops its unread output.
    def close
      @operation.cancel
      @running.delete(self)
      nil
    end

    def inspect = "#<#{self.class} of #{@sandbox.info.id}>"

    private

    def perform(...)
      result = Operation.run(@target, ...)
      @running.delete(self) if result.is_a?(ExitStatus) || result.is_a?(Output)
      result
    end
  end
end
