# frozen_string_literal: true

require "io/wait"

module Cloche
  # Work in the library, and the owner of any sandbox or process that it makes. It waits as Ruby does, on a
  # descriptor: so other threads and fibers run, and any interrupt ends the wait.
  class Operation
    # A call's arguments and options, and the types of those that Wire must know.
    Request = Struct.new(:name, :fields, :types)

    UNINTERRUPTED = { Object => :never }.freeze
    # It bounds what one write copies into the library.
    PIECE = 256 << 10

    class << self
      # Runs one to its end.
      def run(target, request, type, on_progress = nil)
        start(target, request) do |operation|
          operation.result(type, on_progress).tap { operation.cancel }
        end
      end

      # Gives the block's value. If the block does not get to its end, the operation is cancelled.
      def start(target, request)
        bytes = String.new
        json = JSON.generate(Wire.encode(request.fields.compact, request.types, bytes))
        operation = nil
        Thread.handle_interrupt(UNINTERRUPTED) do
          operation = new(ClocheNative::Operation.new(request.name, target, json, bytes))
        end
        yield(operation).tap { operation = nil }
      ensure
        operation&.cancel
      end
    end

    def initialize(native)
      @native = native
      # The library keeps one watch of each kind.
      @reading = Mutex.new
      @writing = Mutex.new
    end

    # Waits until it is ready or done. It takes no lock, so that a signal's handler can close a sandbox.
    def result(type = nil, on_progress = nil)
      wait(false)
      while (event = take).kind == "progress"
        on_progress&.call(decode(event, Progress))
      end
      decode(event, type)
    end

    # The next event of a stream, or nil at its end.
    def shift
      event = @reading.synchronize { take }
      event unless event.kind == "done"
    end

    def decode(event, type) = Wire.decode(JSON.parse(event.json), type, event.bytes)

    # Waits for room. Gives false if nothing reads the input any more.
    def write(bytes)
      @writing.synchronize do
        (0...bytes.bytesize).step(PIECE).all? do |offset|
          piece = bytes.byteslice(offset, PIECE)
          wait(true) while (is_read = natively { @native.write(piece) }).nil?
          is_read
        end
      end
    end

    def close_input = natively { @native.close_input }

    def cancel
      natively do
        @is_cancelled = true
        @native.cancel
      end
    end

    private

    def take
      raise closed if @is_cancelled

      # An interrupt that was held back strikes as the block ends, and must not lose the event.
      wait(false) until natively { @event ||= @native.take }
      event = @event
      @event = nil
      raise(@is_cancelled ? closed : Wire.error(event.json)) if event.kind == "error"

      event
    end

    def wait(for_room)
      bell = nil
      natively do
        descriptor = @native.watch(for_room)
        if descriptor.negative?
          raise Error::Io.new("cannot wait: #{SystemCallError.new(-descriptor).message}", "raise `ulimit -n`")
        end

        bell = IO.for_fd(descriptor, "r")
      end
      bell.wait_readable
    ensure
      bell&.close
    end

    # uniffi's Ruby leaks what it holds if it is interrupted. No call into the library waits.
    def natively(&block)
      Thread.handle_interrupt(UNINTERRUPTED, &block)
    rescue ClocheNative::InternalError => e
      raise Error::Internal.new("cloche has a fault: #{e.message}", "please report it, with this message")
    end

    def closed = Error::Closed.new("it was closed", "close it after its last use")
  end
end
