# frozen_string_literal: true

module Cloche
  # The guest's files. They need no program in the image.
  #
  # #reader yields binary Strings, or gives an Enumerator of them. #writer gives a Writer; or yields it, and
  # closes it if the block gets to its end and aborts it if not.
  class Files
    # A file that is being written. It is complete, and any failure known, only once #close has returned.
    class Writer
      # @api private
      def initialize(sandbox, operation)
        @sandbox = sandbox
        @operation = operation
      end

      # Waits for room.
      # @return [Integer] the number of bytes
      def write(*strings)
        strings.sum do |string|
          bytes = string.to_s
          next bytes.bytesize if @operation.write(bytes)

          # The operation's end says why it stopped reading.
          @operation.shift
          raise Error::Closed.new("the file was closed", "close it after its last write")
        end
      end

      def <<(string) = tap { write(string) }

      def close
        @operation.close_input
        @operation.shift
      end

      # Stops writing, and leaves the file incomplete.
      def abort = @operation.cancel

      def inspect = "#<#{self.class} of #{@sandbox.info.id}>"
    end

    # @api private
    def initialize(sandbox, target)
      @sandbox = sandbox
      @target = target
    end

    def inspect = "#<#{self.class} of #{@sandbox.info.id}>"

    private

    def perform(...) = Operation.run(@target, ...)

    def start_reader(request)
      return enum_for(:start_reader, request) unless block_given?

      Operation.start(@target, request) do |operation|
        while (event = operation.shift)
          yield event.bytes
        end
      end
    end

    def start_writer(request)
      Operation.start(@target, request) do |operation|
        writer = Writer.new(@sandbox, operation)
        block_given? ? yield(writer).tap { writer.close } : writer
      end
    end
  end
end
