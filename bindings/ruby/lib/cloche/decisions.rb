# frozen_string_literal: true

module Cloche
  # The gateway's decisions, from when Sandbox#decisions was called.
  class Decisions
    include Enumerable

    # @api private
    def initialize(sandbox, operation)
      @sandbox = sandbox
      @operation = operation
    end

    # Waits for a decision.
    # @return [Decision, nil] nil once the sandbox has ended
    def shift
      event = @operation.shift
      event && @operation.decode(event, Decision)
    end

    # Yields each decision that has not been read, until the sandbox ends.
    def each
      return enum_for(:each) unless block_given?

      while (decision = shift)
        yield decision
      end
    end

    # Ends the stream, and leaves the sandbox running.
    def close = @operation.cancel

    def inspect = "#<#{self.class} of #{@sandbox.info.id}>"
  end
end
