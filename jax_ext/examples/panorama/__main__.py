from jax_ext.examples.panorama import main

if __name__ == "__main__":
    main()
